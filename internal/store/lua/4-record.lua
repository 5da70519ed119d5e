
-- A record is all that is known of one key of one zone: a header, each node's lease, and details.
-- A bucket's or a slot count's is one string, in that order. A window's is a hash: "r" has the
-- header, the leases and the log's open page, "x" the details, "n" the account's name, and numbered
-- fields the log's full pages. Details may be missing, or cut short after refused.
--
--   used, at       a bucket's level or a log's total, and the time of its last charge
--   born           when the record was made, or 0 if that was before records had details
--   refused        1 if the key has gone over its limit since it was last unused
--   limit          the limit that the key last met, where the zone's limit is a variable
--   previous       the count of the calendar window that ended at previousEnds, in seconds
--   grant          allowance beyond the limit, until grantEnds
--   nameSize       how many members of the index the name takes, or 0 if there is none
--   lifted         1 if the key was reset or unbanned, and has not been banned since
--   lowered        the time of the last refund or reset
--   restored       how many requests the nodes brought back after a loss
--   copied         the count when a node that stopped sharing the zone took its copy

local LEASE = 5e6
local ZEROS = { __index = {
	expires = 0, ban = 0, used = 0, at = 0, head = 0, tail = 0, born = 0, refused = 0, limit = 0, previous = 0,
	previousEnds = 0, grant = 0, grantEnds = 0, nameSize = 0, lifted = 0, lowered = 0, restored = 0, copied = 0,
} }

local function readDetails(r, text)
	if #text == DETAILS_SIZE then
		r.allDetails = true
		r.born, r.refused, r.limit, r.previous, r.previousEnds, r.grant, r.grantEnds, r.nameSize, r.lifted, r.lowered,
			r.restored, r.copied = unpack(DETAILS, text)
	elseif #text == SHORT_DETAILS_SIZE then
		r.born, r.refused = unpack(SHORT_DETAILS, text)
	end
end

-- load reads a record, given its text unless it is a hash. own, if given, is all that this node
-- holds on the key. It replaces the stored lease, so the next call puts a lost message right.
local function load(key, zone, stored, own)
	local r = setmetatable({ key = key, zone = zone, needed = 0, own = own or 0, others = 0 }, ZEROS)
	if zone.kind == WINDOW then
		stored = redis.pcall('HGET', key, 'r')
	end
	if type(stored) ~= 'string' or #stored < HEADER_SIZE then
		r.foreign, r.born = stored and true, now -- a foreign value must not fail the other keys' work
		return r
	end
	local leases, offset
	r.expires, r.ban, r.used, r.at, r.head, r.tail, leases, offset = unpack(HEADER, stored)
	for _ = 1, leases do
		local holder, ends, count = unpack('<ddd', stored, offset)
		if holder == node and own then
			r.storedOwn, r.ownEnds = count, ends
		elseif ends > now then
			r.others = r.others + count
			r.leases = (r.leases or '') .. sub(stored, offset, offset + LEASE_SIZE - 1)
			r.needed = max(r.needed, ends)
		end
		offset = offset + LEASE_SIZE
	end
	if zone.kind == WINDOW then
		r.open = sub(stored, offset)
		readDetails(r, call('HGET', key, 'x') or '')
	else
		readDetails(r, sub(stored, offset))
	end
	return r
end

-- keep makes the record last at least until a time.
local function keep(r, time)
	r.needed = max(r.needed, time)
end

-- amend notes a change to the details that their short form leaves out.
local function amend(r)
	r.changed, r.allDetails = true, true
end

local function packDetails(r)
	if not r.allDetails then
		return pack(SHORT_DETAILS, r.born, r.refused)
	end
	return pack(DETAILS, r.born, r.refused, r.limit, r.previous, r.previousEnds, r.grant, r.grantEnds, r.nameSize, r.lifted, r.lowered,
		r.restored, r.copied)
end

local function savePages(r, indexed)
	for number, text in pairs(r.rewritten) do
		local member = format('%s#%d', r.key, number)
		if not text then
			call('HDEL', r.key, format('%d', number))
			redis.pcall('ZREM', r.zone.index, member)
		else
			call('HSET', r.key, format('%d', number), text)
			if indexed then
				addMember(r.zone, member, unpack('<d', text, #text - 11) + r.zone.length)
			end
		end
	end
end

local function save(r)
	local own, zone = r.own, r.zone
	local renew = own ~= (r.storedOwn or 0) or (own > 0 and r.ownEnds < now + LEASE * 0.9)
	local needed = max(r.needed, r.ban, r.grantEnds, own > 0 and now + LEASE or 0, r.previous > 0 and zone.previousStart and zone.finish or 0)
	needed = max(now, min(needed, now + LONGEST_LIFE))
	-- A key that was reset stays as long as a node may remember its old count or ban.
	local shorten = r.measured and r.lifted == 0 and r.expires > needed + 2 * GRACE
	local newExpiry = needed > r.expires or shorten
	if not (r.changed or renew or (r.expires > 0 and newExpiry)) then
		return
	end
	local empty = r.at + own + r.others + r.grant + r.previous == 0 and r.ban <= now and r.lowered + r.lifted == 0
	if r.foreign or empty then
		call('DEL', r.key)
		if empty then
			return zone.kind ~= CONN and redis.pcall('ZREM', zone.index, r.key)
		end
	end

	if newExpiry then
		r.expires = needed + GRACE
	end
	local leases = (r.leases or '') .. (own > 0 and pack('<ddd', node, now + LEASE, own) or '')
	local text = pack(HEADER, r.expires, r.ban, r.used, r.at, r.head, r.tail, #leases / LEASE_SIZE) .. leases
	if zone.kind ~= WINDOW then
		setString(r.key, text .. packDetails(r), newExpiry and r.expires - now)
	else
		call('HSET', r.key, 'r', text .. (r.open or ''), 'x', packDetails(r))
		if r.name then
			call('HSET', r.key, 'n', r.name)
		end
		if newExpiry then
			call('PEXPIRE', r.key, milliseconds(r.expires - now))
		end
	end

	-- Slots are bounded by the requests in progress. Records from before the index are never evicted.
	local indexed = zone.kind ~= CONN and r.born > 0
	if r.rewritten then
		savePages(r, indexed)
	end
	if indexed and r.tail - r.head > 1 and (newExpiry or r.tail - r.head == 2) then
		addMember(zone, r.key .. '+', r.expires)
	end
	if indexed and (newExpiry or r.name) then
		addMember(zone, r.key, r.expires)
		for part = 2, r.nameSize do
			addMember(zone, format('%s+%d', r.key, part), r.expires)
		end
	end
end

-- clear forgets what the key has used.
local function clear(r)
	for number = floor(r.head / PAGE), floor(r.tail / PAGE) - 1 do
		r.rewritten = r.rewritten or {}
		r.rewritten[number] = false
	end
	if r.restored + r.copied > 0 then
		r.restored, r.copied = 0, 0
		amend(r)
	end
	r.used, r.at, r.head, r.tail, r.refused, r.changed = 0, 0, 0, 0, 0, true
	r.open, r.pages, r.room = nil, nil, nil
end
