-- Takes one node's changes to the list of blocks, and returns those that it has not seen.
--
-- KEYS[1] is a hash. It has "CHANGED UNTIL FORGET OFFENCES RULE" for each network, in the store's
-- milliseconds, beside the fields "epoch" (which tells a node that the data was lost) and "serial".
-- KEYS[2] ranks the networks by the serial number of their last change. KEYS[3] ranks by FORGET those
-- that a rule changed last, and KEYS[4] those that an operator did, which are never dropped for room.
--
-- ARGV is the epoch that the node knows, its last serial number, an epoch for an empty store, the
-- most of the rules' networks to keep and the most to return. Then come six words for each change: the network,
-- the three times relative to now (CHANGED is empty if unknown), the offences and the rule.
local records, changes, byRules, byOperators = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local epoch = redis.call('HGET', records, 'epoch')
if not epoch and #ARGV == 5 then
	return { '', '0', '0' }
elseif not epoch then
	epoch = ARGV[3]
	redis.call('DEL', records, changes, byRules, byOperators)
	redis.call('HSET', records, 'epoch', epoch)
end
local serial = tonumber(redis.call('HGET', records, 'serial') or 0)

local function whole(number)
	return string.format('%.0f', number)
end

-- The later change wins, except that a rule never shortens a block that is in force.
local function replaces(held, changed, ends, offences)
	if not held then
		return true
	end
	local heldChanged, heldEnds = string.match(held, '^(%S+) (%S+)')
	if offences > 0 and changed > 0 and ends > now and tonumber(heldEnds) > now then
		return ends > tonumber(heldEnds)
	end
	return changed > 0 and changed >= tonumber(heldChanged)
end

for i = 6, #ARGV, 6 do
	local network, ends, forget = ARGV[i], now + ARGV[i + 2], now + ARGV[i + 3]
	local changed = ARGV[i + 1] == '' and 0 or now + ARGV[i + 1]
	local offences = tonumber(ARGV[i + 4])
	if replaces(redis.call('HGET', records, network), changed, ends, offences) then
		redis.call('HSET', records, network, table.concat({ whole(changed), whole(ends), whole(forget), ARGV[i + 4], ARGV[i + 5] }, ' '))
		redis.call('ZADD', offences > 0 and byRules or byOperators, whole(forget), network)
		redis.call('ZREM', offences > 0 and byOperators or byRules, network)
	end
	-- A change that lost gets a number too, so that its node hears what won.
	serial = serial + 1
	redis.call('ZADD', changes, whole(serial), network)
end

-- prune drops a ranking's first records, if they have expired or are among the excess. It drops up to
-- two for each change, and returns when the last record expires.
local function prune(ranking, excess)
	local first = redis.call('ZRANGE', ranking, 0, math.floor((#ARGV - 5) / 3), 'WITHSCORES')
	for i = 1, #first, 2 do
		if excess <= 0 and tonumber(first[i + 1]) > now then
			break
		end
		excess = excess - 1
		redis.call('HDEL', records, first[i])
		redis.call('ZREM', changes, first[i])
		redis.call('ZREM', ranking, first[i])
	end
	return tonumber(redis.call('ZRANGE', ranking, -1, -1, 'WITHSCORES')[2] or now)
end

if #ARGV > 5 then
	redis.call('HSET', records, 'serial', whole(serial))
	local last = math.max(prune(byRules, redis.call('ZCARD', byRules) - ARGV[4]), prune(byOperators, 0))
	for _, key in ipairs(KEYS) do
		redis.call('PEXPIRE', key, whole(last - now + 1000))
	end
end

-- A serial number from the future means that a replica which lagged has taken over.
local seen = tonumber(ARGV[2])
if epoch ~= ARGV[1] then
	seen = 0
elseif seen > serial then
	epoch, seen = ARGV[3], 0
	redis.call('HSET', records, 'epoch', epoch)
end
local reply = { epoch, whole(seen), whole(now) }
local unseen = redis.call('ZRANGE', changes, '(' .. whole(seen), '+inf', 'BYSCORE', 'LIMIT', 0, ARGV[5], 'WITHSCORES')
for i = 1, #unseen, 2 do
	local record = redis.call('HGET', records, unseen[i])
	reply[2], reply[#reply + 1] = unseen[i + 1], unseen[i] .. ' ' .. (record or '')
end
return reply
