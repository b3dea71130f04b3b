-- Moves each key's expiry, if it has not moved meanwhile. For each key ARGV[1] packs the observed expiry, as a double,
-- and the new one, as 13 digits. Returns the numbers of the keys where it has moved.
local found, packed, moved = expiries(), {struct.unpack('<' .. string.rep('dc13', #KEYS), ARGV[1])}, {}
for i = 1, #KEYS do
  local at, observed = found[i], packed[2 * i - 1]
  if at == observed or same(at, observed) then
    call('PEXPIREAT', KEYS[i], packed[2 * i])
  else
    moved[#moved + 1] = i
  end
end
return moved
