-- KEYS[1] is held by whoever wrote a value that starts with ARGV[1]. Its holder renews it with the value ARGV[2] for
-- ARGV[3] milliseconds, or releases it if that is 0. A free one is taken only if ARGV[4] is 1.
-- Returns the value afterwards.
local held = redis.call('GET', KEYS[1])
local mine = held and held:sub(1, #ARGV[1]) == ARGV[1]
if mine and ARGV[3] == '0' then
  redis.call('DEL', KEYS[1])
  return false
elseif mine then
  -- PEXPIRE works in a full Redis, and once a script has written, so does SET.
  redis.call('PEXPIRE', KEYS[1], ARGV[3])
  if held == ARGV[2] then return held end
elseif held or ARGV[4] ~= '1' then
  return held
end
redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3])
return ARGV[2]
