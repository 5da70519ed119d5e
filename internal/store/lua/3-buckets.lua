
-- Most calls carry only requests that each ask one limit_req zone. This function judges those
-- without building records, which takes 40% off the store's load. If it meets any other work it
-- returns nil, having written nothing.
local function decideBuckets()
	local job, record, offset = '<H' .. OP, HEADER .. SHORT_DETAILS, cursor + 10 * recordCount
	local answers, outcomes, count, changed, extended = { pack('<dB', now, RAN) }, {}, 0, {}, {}
	while offset <= #input do
		local n, verb, i, zone, rate, limit, cost, credit, charge, ban, _, _, _, _, _, following = unpack(job, input, offset)
		local text = changed[i] or texts[i]
		if n > 1 or verb ~= CHARGE or credit > 0 or charge ~= cost or cost == 0 or (text and #text ~= HEADER_SIZE + SHORT_DETAILS_SIZE) then
			return
		end
		local expires, banned, stored, at, born, refused = 0, 0, 0, 0, now, 0
		if text then
			expires, banned, stored, at, _, _, _, born, refused = unpack(record, text)
		end
		local used, outcome = max(0, stored - drained(rate, now - at)), ADMITTED
		if used > (limit - cost) * REQUEST then
			outcome = REFUSED
		else
			stored, at, refused = used + cost * REQUEST, max(at, now), used > 0 and refused or 0
		end
		local _, own = unpack(HOLDING, input, cursor + 10 * (i - 2))
		if own > 0 or banned > now or (outcome == REFUSED and ban > 0) then
			return
		end
		local needed = min(at + stored * DAY / min(rate, zones[zone].slowest), now + LONGEST_LIFE)
		if needed > expires then
			expires, extended[i] = max(needed, now) + GRACE, zone
		end
		if outcome == ADMITTED or extended[i] or (text and refused == 0) then
			changed[i] = pack(record, expires, 0, stored, at, 0, 0, 0, born, outcome == REFUSED and 1 or refused)
		end
		count, offset = count + 1, following
		answers[count + 1], outcomes[count] = pack(ANSWER, outcome, 0, used, 0, 0, 0, 0, ''), outcome
	end

	writeReceipt(table.concat(outcomes))
	for i, text in pairs(changed) do
		local expires = extended[i] and unpack('<d', text)
		setString(KEYS[i], text, expires and expires - now)
		if expires then
			addMember(zones[extended[i]], KEYS[i], expires)
		end
	end
	return reply(answers)
end

local bucketAnswers = onlyBuckets and decideBuckets()
if bucketAnswers then
	return bucketAnswers
end
