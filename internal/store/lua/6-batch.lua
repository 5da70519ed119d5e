
-- A call is a batch of jobs, each a list of ops. Every record is read once and written once,
-- however many jobs use it.

local records = {}
for i = 1, #KEYS do
	local kind, own
	kind, own, cursor = unpack(HOLDING, input, cursor)
	records[i] = load(KEYS[i], kind == WINDOW, texts[i], own)
end

local zones, zoneCount = {}, nil
zoneCount, cursor = unpack('<H', input, cursor)
for i = 1, zoneCount do
	local kind, mode, slowest, length, precision, first, second, third
	kind, mode, slowest, length, precision, first, second, third, cursor = unpack(ZONE, input, cursor)
	local zone = { kind = kind, mode = mode, slowest = slowest, length = length, precision = precision }
	zones[i] = zone
	if kind == WINDOW and mode == LOG then
		zone.cutoff = now - length + 1
	elseif kind == WINDOW then
		-- The store knows no time zones, so it chooses between the two calendar windows it is offered.
		if third == 0 then
			zone.start = now - now % length
			zone.finish = zone.start + length
		elseif now < second then
			zone.start, zone.finish = first, second
		else
			zone.start, zone.finish = second, third
		end
		zone.cutoff = mode == COUNTER and zone.start - length or zone.start
	end
end

local ops, answers, answerCount = {}, { pack('<dB', now, 1) }, 1
while cursor <= #input do
	local n
	n, cursor = unpack('<H', input, cursor)
	for i = 1, n do
		local op, record, zone = ops[i] or {}, nil, nil
		op.verb, record, zone, op.rate, op.limit, op.cost, op.credit, op.charge, op.ban, op.span, op.at, op.level, op.release, cursor =
			unpack(OP, input, cursor)
		ops[i], op.record, op.zone = op, records[record], zones[zone]
		if op.zone.kind == WINDOW then
			expire(op.record, op.zone)
		end
	end
	local decides = ops[1].verb <= CHARGE
	if decides then
		decide(ops, n)
	end
	for i = 1, n do
		local op = ops[i]
		local r = op.record
		if not decides then
			perform(r, op)
		end
		local stamps = op.verb == EXPORT and allStamps(r) or ''
		answerCount = answerCount + 1
		answers[answerCount] = pack(ANSWER, op.outcome, op.banned, op.used, op.own, op.others,
			op.banLeft, op.total, op.olderAt, op.older, #stamps, stamps)
	end
end

for i = 1, #records do
	save(records[i])
end
return table.concat(answers)
