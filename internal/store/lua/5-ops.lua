
-- An op is one thing done to one record. The judging is that of zone.Local.

-- level returns a bucket's level at a time. Charges that a node collected over op.span arrive in
-- one lump, so the level may sink below empty by what would have drained from them meanwhile.
local function level(r, op, at)
	return max(-drained(op.rate, op.span), r.used - drained(op.rate, at - r.at))
end

local function keepUse(r, op)
	local zone = op.zone
	if r.at == 0 then
		return
	elseif zone.kind == REQ then
		keep(r, r.at + op.span + r.used * DAY / min(op.rate, zone.slowest))
	elseif zone.mode == LOG then
		keep(r, r.at + zone.length)
	else
		keep(r, zone.finish + zone.start - zone.cutoff)
	end
end

local function add(r, op, at)
	if op.zone.kind == REQ then
		r.used, r.at, r.changed = level(r, op, at) + op.charge * REQUEST, max(r.at, at), true
	else
		addStamp(r, op.zone, at, op.charge)
	end
	keepUse(r, op)
end

local function refund(r, op)
	if op.zone.kind == WINDOW then
		removeStamp(r, op.zone, op.at, op.charge)
	elseif r.used > 0 then
		-- What has drained of the charge since is not given back a second time.
		local left = max(0, op.level - drained(op.rate, r.at - op.at))
		r.used, r.changed = max(0, r.used - min(op.charge * REQUEST, left)), true
	end
end

-- read notes in the op what the key has used and what is held on it.
local function read(r, op, room)
	local kind = op.zone.kind
	op.used, op.olderAt, op.older = 0, 0, 0
	if kind == REQ then
		op.used = level(r, op, now)
	elseif kind == WINDOW then
		op.used, op.olderAt, op.older = windowUse(r, op.zone, room)
	end
	op.total, op.own, op.others, op.outcome, op.banned = r.used, r.own, r.others, ADMITTED, 0
	op.banLeft = max(0, r.ban - now)
end

-- judge gives the op the outcome by its limit alone, and returns the outcome with any ban.
local function judge(r, op)
	read(r, op, op.limit - op.cost + op.credit)
	local kind, room, held = op.zone.kind, op.limit - op.cost, r.own + r.others
	local used = op.used - op.credit
	if kind == REQ then
		used, room, held = max(0, op.used - op.credit * REQUEST), room * REQUEST, held * REQUEST
	end
	if room < 0 or used > room then
		op.outcome = REFUSED
	elseif used + held > room then
		op.outcome = kind == CONN and REFUSED or UNDECIDED
	end
	return op.banLeft > 0 and REFUSED or op.outcome
end

local function banOnce(r, op)
	if op.ban > 0 and op.banLeft == 0 and now + op.ban > r.ban then -- another line may have banned it for longer
		r.ban, r.changed, op.banned, op.banLeft = now + op.ban, true, 1, op.ban
	end
end

-- decide judges the first n ops together. Unless all are admitted, none is charged.
local function decide(ops, n)
	local outcome = ADMITTED
	for i = 1, n do
		outcome = max(outcome, judge(ops[i].record, ops[i]))
	end
	for i = 1, n do
		local op = ops[i]
		local r = op.record
		if op.outcome == REFUSED then
			keepUse(r, op) -- the rate may have been lowered, or the window lengthened
			banOnce(r, op)
		elseif outcome == ADMITTED and op.charge > 0 then
			if op.verb == HOLD then
				r.own = r.own + op.charge
			elseif op.verb == CHARGE then
				add(r, op, now)
			end
		end
	end
end

local function perform(r, op)
	local verb = op.verb
	r.own = max(0, r.own - op.release)
	if verb == ADD then
		add(r, op, op.at > 0 and min(op.at, now) or now)
	elseif verb == REFUND then
		refund(r, op)
	elseif verb == BAN then
		r.ban, r.changed = now + op.ban, true
	elseif verb == RESET then
		clear(r)
		r.ban = 0
	end
	read(r, op, math.huge)
	if verb == BAN_ONCE then
		banOnce(r, op)
	end
end
