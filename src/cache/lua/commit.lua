-- Changes each key only if it is still as observed. ARGV[1] is the keys' type, and each key has five more: the
-- action, the SHA-1 of the observed contents, the observed expiry ('' to ignore it), the new expiry and the value.
-- Returns each key's expiry afterwards, or why it was left.
local CHANGED, EXPIRY_MOVED, FULL = -10, -11, -12
local ADD = {hash = 'HSET', list = 'RPUSH', set = 'SADD', zset = 'ZADD'}
local kind = ARGV[1]

local function write(i, value, expires)
  if kind == 'string' then
    if expires == '-1' then return try('SET', KEYS[i], value) end
    return try('SET', KEYS[i], value, 'PXAT', expires)
  end
  local position = 1
  while position <= #value do
    local part = {}
    -- Lua can pass only so many arguments at once.
    while position <= #value and #part < 1000 do
      local colon = value:find(':', position, true)
      local last = colon + tonumber(value:sub(position, colon - 1))
      part[#part + 1] = value:sub(colon + 1, last)
      position = last + 1
    end
    if kind == 'zset' then
      for n = 1, #part, 2 do part[n], part[n + 1] = part[n + 1], part[n] end
    end
    local reply = try(ADD[kind], KEYS[i], unpack(part))
    if type(reply) == 'table' then return reply end
  end
  if expires ~= '-1' then call('PEXPIREAT', KEYS[i], expires) end
  return {}
end

local function commit(i, action, sha, observed, expires, value)
  local at = expiry(i)
  if (at == -2) ~= (action == 'fill') then return CHANGED end
  if at ~= -2 then
    local held = contents(i, kind)
    if not held or redis.sha1hex(held) ~= sha then return CHANGED end
    if observed ~= '' and not same(at, tonumber(observed)) then return EXPIRY_MOVED end
  end
  if action == 'extend' then
    if at == -1 or at >= tonumber(expires) then return at end
    -- It may be another pass's provisional value: see expiry.rs.
    if at % 256 <= 4 then return CHANGED end
    call('PEXPIREAT', KEYS[i], expires)
    return tonumber(expires)
  end
  if action == 'delete' or (action == 'replace' and kind ~= 'string') then call('DEL', KEYS[i]) end
  if action == 'delete' then return -2 end
  local failure = write(i, value, expires).err
  if not failure then return tonumber(expires) end
  if not failure:find('OOM') then error({err = failure}) end
  -- A full Redis refuses the new value. The old one is known to be wrong, and its room lets the new one in.
  if action == 'fill' then return FULL end
  call('DEL', KEYS[i])
  return write(i, value, expires).err and FULL or tonumber(expires)
end

local results = {}
for i = 1, #KEYS do results[i] = commit(i, unpack(ARGV, 5 * i - 3, 5 * i + 1)) end
return results
