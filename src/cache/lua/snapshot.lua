-- For each key, its expiry and then its contents, its type if that is not ARGV[1], or nil.
local found = {}
for i = 1, #KEYS do
  local at = expiry(i)
  found[2 * i - 1] = at
  found[2 * i] = at ~= -2 and (contents(i, ARGV[1]) or call('TYPE', KEYS[i]))
end
return found
