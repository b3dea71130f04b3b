-- Each key's expiry, packed as doubles.
local found = {}
for i = 1, #KEYS do found[i] = expiry(i) end
return struct.pack('<' .. string.rep('d', #KEYS), unpack(found))
