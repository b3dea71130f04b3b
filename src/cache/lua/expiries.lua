-- Each key's expiry, packed as doubles.
return struct.pack('<' .. string.rep('d', #KEYS), unpack(expiries()))
