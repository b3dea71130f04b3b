-- A local is much quicker to reach than a global.
local call, try, type, KEYS = redis.call, redis.pcall, type, KEYS

-- When a key expires, in Unix milliseconds: -1 for never, -2 if it is absent.
-- Before Redis 7.0 that is a sum of two readings, so it can be off by a millisecond or two.
local exact = true
local function expiry(i)
  if exact then
    local at = try('PEXPIRETIME', KEYS[i])
    if type(at) == 'number' then return at end
    exact = false
  end
  local left = call('PTTL', KEYS[i])
  if left < 0 then return left end
  local now = call('TIME')
  return now[1] * 1000 + math.floor(now[2] / 1000) + left
end

-- Every key's expiry. It spares each key a function call and a protected one, which cost a tenth of the time.
local function expiries()
  local found = {unpack(KEYS)}
  found[1] = expiry(1)
  for i = 2, #KEYS do found[i] = exact and call('PEXPIRETIME', KEYS[i]) or expiry(i) end
  return found
end

local function same(a, b)
  return a == b or (not exact and a > 0 and math.abs(a - b) <= 2)
end
