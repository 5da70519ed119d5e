
-- An op is one thing done to one record. The judging is that of zone.Local.

local ADD, REFUND, READ, DESCRIBE, EXPORT, COPY = 3, 4, 5, 6, 7, 8
local BAN, BAN_UNTIL, RESET, GRANT, NAME, RESTORE, MARK_REFUSED = 9, 10, 11, 12, 13, 14, 15
local BEGAN_BAN, NAMED = 1, 2
local MOST_LEVEL, MOST_GRANT, NAME_PART = 2e8 * REQUEST, 2e9, 400

-- keepUse makes the record last as long as its count matters.
local function keepUse(r, op)
	local zone = op.zone
	r.measured = r.at > 0 or r.lowered == 0 -- so the expiry may be brought forward
	if r.at == 0 then
		return
	elseif zone.kind == REQ then
		keep(r, r.at + op.span + r.used * DAY / min(op.rate, zone.slowest))
	elseif zone.mode == LOG then
		keep(r, r.at + zone.length)
	else
		keep(r, zone.nextFinish or zone.finish + zone.start - zone.cutoff)
	end
end

local function lower(r)
	r.lowered = now
	amend(r)
end

local function add(r, op, at)
	if op.zone.kind == REQ then
		if op.verb == CHARGE and op.used <= 0 then
			r.refused = 0
		end
		local used = level(r, op, at) + op.charge * REQUEST + op.level
		r.used, r.at, r.changed = op.span > 0 and used or min(used, MOST_LEVEL), max(r.at, at), true
		if op.level < 0 then -- a node's refunds outweigh its charges
			lower(r)
		end
	elseif #op.data > 0 then
		mergeStamps(r, op.zone, op.data, 0)
	else
		addStamp(r, op.zone, at, op.charge)
	end
end

local function refund(r, op)
	if op.span == 0 and op.at < r.born then
		return -- the charge went with an earlier record
	elseif op.zone.kind == WINDOW then
		removeStamp(r, op.zone, op.at, op.charge, op.span > 0)
	elseif r.used > 0 then
		-- What has drained of the charge since is not given back a second time.
		local left = max(0, op.level - drained(op.rate, r.at - op.at))
		r.used = max(0, r.used - min(op.charge * REQUEST, left))
	end
	lower(r)
end

local function setBan(r, ends)
	local lifted = ends <= now and 1 or 0
	r.ban, r.changed = ends, true
	if r.lifted ~= lifted then
		r.lifted = lifted
		amend(r)
	end
end

-- read notes in the op what the key has used and what is held on it.
local function read(r, op, room)
	local kind = op.zone.kind
	op.used, op.reply = 0, ''
	if kind == REQ then
		op.used = level(r, op, now)
	elseif kind == WINDOW then
		local olderAt, older
		op.used, olderAt, older = windowUse(r, op.zone, room)
		op.reply = pack('<dddddd', r.used, olderAt, older, r.at, r.grant, max(0, r.grantEnds - now))
	end
	op.own, op.others, op.outcome, op.flags = r.own, r.others, ADMITTED, r.nameSize > 0 and NAMED or 0
	op.banLeft = max(0, r.ban - now)
end

-- judge gives the op the outcome by its limit alone, and returns the outcome with any ban.
local function judge(r, op)
	local kind, room, held = op.zone.kind, op.limit + r.grant - op.cost, r.own + r.others
	read(r, op, op.cost > 0 and room + op.credit or room - 1)
	local used = op.used - op.credit
	if kind == REQ then
		used, room, held = max(0, op.used - op.credit * REQUEST), room * REQUEST, held * REQUEST
	end
	if op.cost > 0 and (room < 0 or used > room) then
		op.outcome = REFUSED
	elseif op.cost > 0 and used + held > room then
		op.outcome = kind == CONN and REFUSED or UNDECIDED
	elseif kind == WINDOW and op.credit > 0 then -- its reset is when the next request fits, which has no credit
		read(r, op, max(0, op.limit + r.grant - 1))
	end
	return op.banLeft > 0 and REFUSED or op.outcome
end

local function noteLimit(r, op)
	if op.zone.tiered and op.limit > 0 and op.limit ~= r.limit and r.at + r.own > 0 then
		r.limit = op.limit
		amend(r)
	end
end

-- decide judges the first n ops together, and returns the outcome. Unless all are admitted, none is charged.
local function decide(ops, n)
	local outcome = ADMITTED
	for i = 1, n do
		outcome = max(outcome, judge(ops[i].record, ops[i]))
	end
	for i = 1, n do
		local op = ops[i]
		local r = op.record
		if op.outcome == REFUSED and r.at > 0 and r.refused == 0 then
			r.refused, r.changed = 1, true
		end
		if op.outcome == REFUSED and op.ban > 0 and op.banLeft == 0 and now + op.ban > r.ban then -- another line may have banned it for longer
			setBan(r, now + op.ban)
			op.flags, op.banLeft = op.flags + BEGAN_BAN, op.ban
		elseif outcome == ADMITTED and op.charge > 0 and op.verb == HOLD then
			r.own = r.own + op.charge
		elseif outcome == ADMITTED and op.charge > 0 and op.verb == CHARGE then
			add(r, op, now)
		end
		noteLimit(r, op)
		keepUse(r, op)
	end
	return outcome
end

local function perform(r, op)
	local verb, zone = op.verb, op.zone
	r.own = max(0, r.own - op.release)
	if verb == ADD then
		add(r, op, op.at > 0 and min(op.at, now) or now)
	elseif verb == REFUND then
		refund(r, op)
	elseif verb == BAN then
		setBan(r, now + op.ban)
	elseif verb == BAN_UNTIL and op.at > max(now, r.ban) then
		setBan(r, op.at)
	elseif verb == RESET then
		clear(r)
		setBan(r, 0)
		lower(r)
	elseif verb == GRANT then
		r.grant, r.grantEnds = max(0, min(r.grant + op.charge, MOST_GRANT)), zone.finish or now + zone.length
		amend(r)
	elseif verb == NAME and r.expires + r.at + r.grant > 0 then
		r.name, r.nameSize = op.data, min(255, ceil(#op.data / NAME_PART))
		amend(r)
	elseif verb == RESTORE then
		restore(r, op)
	elseif verb == MARK_REFUSED and r.refused == 0 then
		r.refused, r.changed = 1, true
	end
	noteLimit(r, op)
	-- Only a charge says at which rate a bucket drains, so a mere look leaves its expiry alone.
	if zone.kind == WINDOW or (zone.kind == REQ and (verb == ADD or verb == RESTORE or not zone.tiered)) then
		keepUse(r, op)
	end

	-- The wait that matters is that for the oldest request or, in an overdrawn log, for room.
	local limit = op.limit > 0 and op.limit or r.limit
	read(r, op, verb == DESCRIBE and limit > 0 and limit + r.grant - 1 or math.huge)
	if verb == COPY and op.used > 0 then
		r.copied = min(zone.kind == REQ and ceil(op.used / REQUEST) or r.used, MOST_COUNT)
		amend(r)
	end
	if zone.kind == WINDOW and (verb == DESCRIBE or verb == EXPORT or verb == COPY) then
		local name = verb ~= EXPORT and r.nameSize > 0 and (r.name or call('HGET', r.key, 'n')) or ''
		local previous = zone.previousStart and r.previous or 0
		op.reply = op.reply .. pack('<ddI4c0', r.limit, previous, #name, name) .. (verb == DESCRIBE and '' or allStamps(r))
	end
end
