
-- A node restores a key with what it knows of it: after the store has lost data, when the node
-- starts, and when a zone gains sync. restore.go says what the reasons mean.

local OWN, COPIED, SAVED = 0, 1, 2
local CLOCK_ERROR = 1e6

-- level returns a bucket's level at a time. Charges that a node collected over op.span arrive in
-- one lump, so the level may sink below empty by what would have drained from them meanwhile.
local function level(r, op, at)
	return max(-drained(op.rate, op.span), r.used - drained(op.rate, at - r.at))
end

local function sumStamps(text)
	local sum = 0
	for offset = 1, #text, STAMP_SIZE do
		sum = sum + select(2, unpack(STAMP, text, offset))
	end
	return sum
end

-- missing returns how much of what the node knows is not in the record. The node last heard from
-- the store at heardAt, and the latest charge that it knows of was at chargedAt.
local function missing(r, reason, known, present, unit, heardAt, chargedAt)
	if reason == OWN then
		return known
	elseif reason == COPIED then
		return known - min(present, r.copied * unit)
	elseif r.born > heardAt then -- all that is in the record is new to the node, unless another restored it
		return known - min(present, r.restored * unit)
	elseif r.lowered >= chargedAt and r.lowered <= heardAt then -- the node has missed a refund or a reset
		return 0
	elseif reason == SAVED and r.zone.mode ~= FIXED and r.born <= chargedAt + CLOCK_ERROR and r.at >= chargedAt - CLOCK_ERROR then
		return 0 -- the record is up to date, and the node's copy of a log or a bucket may drain too slowly
	end
	return known - present
end

local function restore(r, op)
	local zone = r.zone
	local reason, heardAt, chargedAt, banEnds, previous, grant, grantEnds, offset = unpack('<Bdddddd', op.data)
	local own = reason == OWN or reason == COPIED
	if banEnds > max(now, r.ban) and (own or r.lifted == 0) then
		r.ban, r.lifted = banEnds, 0
	end
	local added = 0
	if zone.kind == REQ then
		local present = level(r, op, now)
		added = max(0, missing(r, reason, op.level, present, REQUEST, heardAt, chargedAt))
		if added > 0 then
			r.used, r.at = present + added, now
		end
		added = ceil(added / REQUEST)
	elseif zone.kind == WINDOW then
		local stamps = sub(op.data, offset)
		local known = sumStamps(stamps)
		added = max(0, missing(r, reason, known, r.used, 1, heardAt, chargedAt))
		if added > 0 then
			mergeStamps(r, zone, stamps, known - added)
		end
		if previous > 0 and (reason == OWN or (previous > r.previous and (r.lowered == 0 or r.born > heardAt))) then
			addPrevious(r, zone, zone.start - 1, reason == OWN and previous or previous - r.previous)
		end
		if grantEnds > now and (reason == OWN or r.grantEnds == 0) then
			r.grant, r.grantEnds = min(r.grant + grant, MOST_COUNT / 2), zone.finish or max(r.grantEnds, grantEnds)
		end
	end
	if not own then
		r.restored = min(r.restored + added, MOST_COUNT)
	end
	amend(r)
end
