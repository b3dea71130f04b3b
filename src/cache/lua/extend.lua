-- Moves each key's expiry from ARGV[1] (packed doubles) to ARGV[2] (13 digits each), if it has not moved meanwhile.
-- Returns the numbers of the keys where it has.
local observed, targets, moved = {struct.unpack('<' .. string.rep('d', #KEYS), ARGV[1])}, ARGV[2], {}
for i = 1, #KEYS do
  local at = expiry(i)
  if at == observed[i] or same(at, observed[i]) then
    call('PEXPIREAT', KEYS[i], targets:sub(13 * i - 12, 13 * i))
  else
    moved[#moved + 1] = i
  end
end
return moved
