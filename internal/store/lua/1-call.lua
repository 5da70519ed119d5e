-- The files in this folder, joined in order, are the one script that the store runs. wire.go
-- writes its argument, and reply.go reads its answer. Times are microseconds on the store's clock,
-- and numbers are doubles, which are exact up to 2^53.
--
-- KEYS are the node's receipt, then the records, and then each zone's index.

local floor, ceil, max, min = math.floor, math.ceil, math.max, math.min
local pack, unpack, sub, format = struct.pack, struct.unpack, string.sub, string.format
local call, spread = redis.call, _G.unpack

local clock = call('TIME')
local now = clock[1] * 1e6 + clock[2]

local BAD_CLOCK, RAN, REPEATED, DATA_LOST = 0, 1, 2, 3

local input = ARGV[1]
local node, earliest, latest, sequence, acknowledged, recordCount, zoneCount, cursor = unpack('<dddddHH', input)
-- A call that its node has given up on, or made with a wrong idea of the time, does nothing.
if now < earliest or now > latest then
	return pack('<dB', now, BAD_CLOCK)
end

-- texts[i] is the value of KEYS[i], if that is a string.
local texts = call('MGET', spread(KEYS, 1, min(recordCount + 1, 1000)))
for i = #texts + 1, recordCount + 1 do -- Lua's stack bounds a call's arguments
	texts[i] = call('MGET', KEYS[i])[1]
end

-- The receipt has the number and time of the node's last call, and its decisions' outcomes.
-- It keeps a call from running twice, and shows when the store has lost calls that it answered.
local receipt = texts[1]
if not receipt or #receipt < 16 then
	receipt = pack('<dd', 0, 0)
end
local lastSequence = unpack('<d', receipt)
if lastSequence >= sequence then
	return pack('<dB', now, REPEATED) .. sub(receipt, 9)
elseif lastSequence < acknowledged then
	return pack('<dB', now, DATA_LOST) .. sub(receipt, 9, 16)
end

local GRACE = 1e6 -- a record outlives its use by this, so that a busy one seldom needs a new expiry
local LONGEST_LIFE = 10 * 365 * 86400e6

local HOLDING, ZONE, OP, ANSWER = '<Hd', '<BBBdddddddddd', '<BHHddddddddddI4c0', '<BBddddI4c0'
local REQ, WINDOW, CONN = 0, 1, 2
local LOG, COUNTER, FIXED = 0, 1, 2
local ADMITTED, UNDECIDED, REFUSED = 0, 1, 2
local CHECK, HOLD, CHARGE = 0, 1, 2
local REQUEST, DAY = 1e6, 86400

-- A record starts with a header: expires, ban, used, at, head, tail, and the number of leases.
local HEADER, HEADER_SIZE = '<ddddddH', 50
-- Its details are born, refused, limit, previous, previousEnds, grant, grantEnds, nameSize, lifted,
-- lowered, restored and copied. 4-record.lua says what they mean and where they are kept.
local DETAILS, DETAILS_SIZE = '<dBI4I4I4I4dBBdI4I4', 51
local SHORT_DETAILS, SHORT_DETAILS_SIZE = '<dB', 9
local LEASE_SIZE, PAGE = 24, 32

-- drained returns elapsed × rate / DAY, rounded down, as algo.Rate does. It is exact for all that
-- a bucket can hold.
local function drained(rate, elapsed)
	if elapsed <= 0 then
		return 0
	end
	local rest = rate % DAY
	return elapsed * floor(rate / DAY) + floor(elapsed / DAY) * rest + floor(elapsed % DAY * rest / DAY)
end

local function milliseconds(time)
	return format('%d', time / 1000 + 1)
end

-- setString writes a record that is a string. Without a life it expires as it would have.
local function setString(key, text, life)
	if life then
		call('SET', key, text, 'PX', milliseconds(life))
	else
		call('SET', key, text, 'KEEPTTL')
	end
end

local zones, onlyBuckets = {}, true
for i = 1, zoneCount do
	local kind, mode, tiered, capacity, smallest, slowest, length, precision, a, b, c, d, e
	kind, mode, tiered, capacity, smallest, slowest, length, precision, a, b, c, d, e, cursor = unpack(ZONE, input, cursor)
	local zone = {
		kind = kind, tiered = tiered == 1, slowest = slowest,
		index = KEYS[1 + recordCount + i], capacity = capacity, smallest = smallest, members = {}, evicted = 0,
	}
	zones[i], onlyBuckets = zone, onlyBuckets and kind == REQ
	if kind == WINDOW then
		zone.mode, zone.length, zone.precision = mode, length, precision
		-- The store knows no time zones, so it chooses among the calendar boundaries it is offered.
		if mode == LOG then
			zone.start = now - length + 1
		elseif e == 0 then
			zone.start = now - now % length
			zone.finish = zone.start + length
		elseif now < c then
			zone.previousStart, zone.start, zone.finish, zone.nextFinish = a, b, c, d
		else
			zone.previousStart, zone.start, zone.finish, zone.nextFinish = b, c, d, e
		end
		zone.cutoff = mode == COUNTER and zone.start - length or zone.start
	end
end
