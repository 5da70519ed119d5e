
-- Most calls carry only requests that each ask one limit_req zone. This function judges those
-- without building records, which takes 40% off the store's load. If it meets any other work it
-- returns nil, having written nothing.
local function decideBuckets()
	local offset = cursor + 9 * #KEYS
	if sub(input, cursor, offset - 1) ~= string.rep('\0', 9 * #KEYS) then
		return -- not all are buckets on which this node holds nothing
	end
	local slowest, zoneCount, _ = {}, nil, nil
	zoneCount, offset = unpack('<H', input, offset)
	for i = 1, zoneCount do
		_, _, slowest[i], _, _, _, _, _, offset = unpack(ZONE, input, offset)
	end

	local job = '<H' .. OP
	local answers, count, changed, lives = { pack('<dB', now, 1) }, 1, {}, {}
	while offset <= #input do
		local n, verb, i, zone, rate, limit, cost, credit, charge, ban, _, _, _, _, following = unpack(job, input, offset)
		local text = changed[i] or texts[i]
		if n > 1 or verb ~= CHARGE or credit > 0 or charge ~= cost or (text and #text ~= HEADER_SIZE) then
			return
		end
		local expires, banned, stored, at = 0, 0, 0, 0
		if text then
			expires, banned, stored, at = unpack('<dddd', text)
		end
		local used, outcome = max(0, stored - drained(rate, now - at)), ADMITTED
		if used > (limit - cost) * REQUEST then
			outcome = REFUSED
		else
			stored, at = used + cost * REQUEST, max(at, now)
		end
		if banned > now or (outcome == REFUSED and ban > 0) then
			return
		end
		local needed = min(at + stored * DAY / min(rate, slowest[zone]), now + LONGEST_LIFE)
		if needed > expires then
			expires = max(needed, now) + GRACE
			lives[i] = expires - now
		end
		if outcome == ADMITTED or lives[i] then
			changed[i] = pack(HEADER, expires, 0, stored, at, 0, 0, 0)
		end
		count, offset = count + 1, following
		answers[count] = pack(ANSWER, outcome, 0, used, 0, 0, 0, 0, 0, 0, 0, '')
	end

	for i, text in pairs(changed) do
		setString(KEYS[i], text, lives[i])
	end
	return table.concat(answers)
end

local bucketAnswers = decideBuckets()
if bucketAnswers then
	return bucketAnswers
end
