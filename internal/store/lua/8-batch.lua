
-- A call is a batch of jobs, each a list of ops. Every record is read once and written once,
-- however many jobs use it.

local records, answers, outcomes = {}, { pack('<dB', now, RAN) }, {}

local function runJobs()
	for i = 2, recordCount + 1 do
		local zone, own
		zone, own, cursor = unpack(HOLDING, input, cursor)
		records[i] = load(KEYS[i], zones[zone], texts[i], own)
	end
	local ops = {}
	while cursor <= #input do
		local n
		n, cursor = unpack('<H', input, cursor)
		for i = 1, n do
			local op, record, zone = ops[i] or {}, nil, nil
			op.verb, record, zone, op.rate, op.limit, op.cost, op.credit, op.charge, op.ban, op.span, op.at, op.level,
				op.release, op.data, cursor = unpack(OP, input, cursor)
			ops[i], op.record, op.zone = op, records[record], zones[zone]
			if op.zone.kind == WINDOW then
				expire(op.record, op.zone)
			end
		end
		local decides = ops[1].verb <= CHARGE
		if decides then
			outcomes[#outcomes + 1] = decide(ops, n)
		end
		for i = 1, n do
			local op = ops[i]
			if not decides then
				perform(op.record, op)
			end
			answers[#answers + 1] = pack(ANSWER, op.outcome, op.flags, op.used, op.own, op.others, op.banLeft, #op.reply, op.reply)
		end
	end
end

-- Jobs that fail on a damaged record get a receipt too, or the node would send them for ever.
local ran, failure = pcall(runJobs)
writeReceipt(ran and table.concat(outcomes) or '')
if not ran then
	error(failure)
end
for i = 2, recordCount + 1 do
	save(records[i])
end
return reply(answers, coarsen)
