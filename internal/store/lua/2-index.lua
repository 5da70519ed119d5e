
-- A zone's index keeps the zone within its size. It is a sorted set, scored by expiry, in which
-- each member stands for about the same number of bytes: a record is its key's name, a full page
-- of a log is NAME#PAGE, an open page of several stamps is NAME+, and each further part of a long
-- account name is NAME+PART.

local SAMPLE = 64

local function addMember(zone, member, expires)
	local members = zone.members
	members[#members + 1] = milliseconds(expires)
	members[#members + 1] = member
end

-- rank returns what a record is worth, in requests, and its members. A refusal only breaks a tie.
-- A ban or a grant is worth the time of its end, which is more than any count.
local function rank(zone, key)
	local text, details
	if zone.kind == WINDOW then
		text, details = redis.pcall('HGET', key, 'r'), redis.pcall('HGET', key, 'x')
	else
		text = call('MGET', key)[1]
	end
	local record = { key, key .. '+', worth = 0, banned = false }
	if type(text) ~= 'string' or #text < HEADER_SIZE then
		return record
	end
	local _, ban, used, at, head, tail, leases = unpack(HEADER, text)
	if zone.kind == REQ then
		record.worth = ceil(max(0, used - drained(zone.slowest, now - at)) / REQUEST)
	elseif at >= (zone.previousStart or zone.cutoff) then
		record.worth = used
	end
	for number = floor(head / PAGE), floor(tail / PAGE) - 1 do
		record[#record + 1] = format('%s#%d', key, number)
	end
	details = details or zone.kind == REQ and sub(text, HEADER_SIZE + leases * LEASE_SIZE + 1) or ''
	if #details == DETAILS_SIZE then
		local _, _, _, previous, previousEnds, _, grantEnds, nameSize = unpack(DETAILS, details)
		record.worth = max(record.worth, previousEnds * 1e6 == zone.start and previous or 0, grantEnds > now and grantEnds or 0)
		for part = 2, nameSize do
			record[#record + 1] = format('%s+%d', key, part)
		end
	end
	if #details >= SHORT_DETAILS_SIZE and record.worth > 0 then
		record.worth = record.worth + select(2, unpack(SHORT_DETAILS, details)) / 2
	end
	record.banned = ban > now
	record.worth = max(record.worth, record.banned and ban or 0) + leases
	return record
end

-- sample returns some of a zone's records, the least used first. It leaves out the spared keys.
local function sample(zone, members, spared)
	local records, seen, bans = {}, {}, 0
	for _, member in ipairs(members) do
		local key = string.match(member, '^(.*:%x+)')
		if not (seen[key] or spared[key]) then
			local record = rank(zone, key)
			record[#record + 1] = member -- it may have outlived its page or its record
			records[#records + 1], seen[key], bans = record, true, bans + (record.banned and 1 or 0)
		end
	end
	-- Bans may take only half of a zone, or a flood of them would leave no room for counts.
	local bansFirst = bans > #records / 2
	table.sort(records, function(a, b)
		if bansFirst and a.banned ~= b.banned then
			return a.banned
		end
		return a.worth < b.worth
	end)
	return records
end

-- evict drops the first records of a sample, none worth more than most, and returns how many
-- members that frees. Dropping several at once pays for reading the sample.
local function evict(zone, records, most)
	local freed = 0
	for i = 1, min(ceil(#records / 2), ceil(zone.capacity / 8)) do
		local record = records[i]
		if record.worth > most or (i > ceil(#records / 16) and record.worth ~= records[1].worth) then
			break
		end
		call('DEL', record[1])
		freed = freed + call('ZREM', zone.index, spread(record))
		zone.evicted = zone.evicted + (record.worth > 0 and 1 or 0)
	end
	return freed
end

-- makeRoom frees members of a full index, and returns how many. If logs take most of the zone it
-- coarsens one, which loses no count.
local function makeRoom(zone, coarsen)
	local members, logs = call('ZRANDMEMBER', zone.index, SAMPLE), {}
	for _, member in ipairs(members) do
		logs[#logs + 1] = string.match(member, '^(.*:%x+)#%d+$')
	end
	local freed = #logs > #members / 2 and coarsen(zone, logs[1]) or 0
	return freed > 0 and freed or evict(zone, sample(zone, members, {}), math.huge)
end

-- shrinkLargestZone makes room in a store that is out of memory, so that a flood in one zone does
-- not end sharing for all. The cause may lie elsewhere, so it drops only keys that have hardly
-- been used, and leaves every zone the smallest size.
local function shrinkLargestZone()
	local HARDLY_USED = 10
	local largest, size = nil, 1
	for _, zone in ipairs(zones) do
		local ratio = call('ZCARD', zone.index) / zone.smallest
		if ratio > size then
			largest, size = zone, ratio
		end
	end
	local spared = {} -- they have been read, and are about to be written
	for _, key in ipairs(KEYS) do
		spared[key] = true
	end
	local wanted = largest and 2 * recordCount + SAMPLE or 0
	while wanted > 0 do
		local freed = evict(largest, sample(largest, call('ZRANDMEMBER', largest.index, SAMPLE), spared), HARDLY_USED)
		wanted = freed > 0 and wanted - freed or 0
	end
end

-- The receipt must be written before any record. A store that is out of memory refuses only a
-- script's first write, so the call then runs whole or not at all.
local function writeReceipt(outcomes)
	local text = pack('<dd', sequence, now) .. outcomes
	local result = redis.pcall('SET', KEYS[1], text, 'EX', '86400')
	if result.err then
		if string.find(result.err, 'OOM') then
			pcall(shrinkLargestZone)
		end
		call('SET', KEYS[1], text, 'EX', '86400')
	end
end

-- dropExpired removes some of an index's expired members, and reports whether more may be left.
-- All of a fixed window's keys expire together, and removing them in one call would stall the store.
local function dropExpired(index)
	local MOST = 1000
	local expired = call('ZRANGE', index, '0', format('%d', now / 1000), 'BYSCORE', 'LIMIT', 0, MOST)
	if #expired > 0 then
		call('ZREM', index, spread(expired))
	end
	return #expired == MOST
end

local function updateIndex(zone, coarsen)
	local index, members = zone.index, zone.members
	for first = 1, #members, 1000 do
		call('ZADD', index, spread(members, first, min(first + 999, #members)))
	end
	-- Expired members go faster than new ones come, so they never push out a live key.
	for _ = 1, #members, 1000 do
		if not dropExpired(index) then
			break
		end
	end
	-- A zone whose size was lowered shrinks by a little with each call.
	local excess = min(call('ZCARD', index) - zone.capacity, #members)
	while excess > 0 do
		excess = excess - max(1, makeRoom(zone, coarsen))
	end
	local last = call('ZRANGE', index, '-1', '-1', 'WITHSCORES')[2]
	if last then
		call('PEXPIRE', index, milliseconds(max(0, last * 1000 - now)))
	end
end

-- reply brings the indexes up to date, and completes the answer with each zone's evictions.
-- A store that refuses the index's commands still shares limits, and answers -1.
local function reply(answers, coarsen)
	for _, zone in ipairs(zones) do
		if #zone.members > 0 and not pcall(updateIndex, zone, coarsen) then
			zone.evicted = -1
		end
		answers[#answers + 1] = pack('<d', zone.evicted)
	end
	return table.concat(answers)
end
