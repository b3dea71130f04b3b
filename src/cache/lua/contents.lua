-- A key's value, or its elements as length:bytes. Nil if it has another type. The key must exist.
local function contents(i, kind)
  local found
  if kind == 'string' then found = try('GET', KEYS[i])
  elseif kind == 'hash' then found = try('HGETALL', KEYS[i])
  elseif kind == 'list' then found = try('LRANGE', KEYS[i], 0, -1)
  elseif kind == 'set' then found = try('SMEMBERS', KEYS[i])
  else found = try('ZRANGE', KEYS[i], 0, -1, 'WITHSCORES') end
  if type(found) ~= 'table' then return found end
  if found.err then
    if not found.err:find('WRONGTYPE') then error(found) end
    return nil
  end
  for n = 1, #found do found[n] = #found[n] .. ':' .. found[n] end
  return table.concat(found)
end
