
-- A window's stamps are numbered from head to tail, oldest first. They lie in pages, so that the
-- work for a request does not grow with the log. The arithmetic is that of algo.Window.

local LONG_LOG = 4096 -- a log of this many stamps goes on in as many slots a window
local STAMP, STAMP_SIZE, MOST_COUNT = '<dI4', 12, 4e9

local function page(r, number)
	if number == floor(r.tail / PAGE) then
		return r.open or ''
	end
	r.pages = r.pages or {}
	r.pages[number] = r.pages[number] or call('HGET', r.key, format('%d', number))
	return r.pages[number]
end

-- setPage replaces a full page, or with false drops it.
local function setPage(r, number, text)
	r.pages, r.rewritten = r.pages or {}, r.rewritten or {}
	r.pages[number], r.rewritten[number] = text, text
end

local function stamp(r, i)
	local at, count = unpack(STAMP, page(r, floor(i / PAGE)), i % PAGE * STAMP_SIZE + 1)
	return at, count
end

local function setStamp(r, i, at, count)
	local number, offset = floor(i / PAGE), i % PAGE * STAMP_SIZE
	local text = page(r, number)
	text = sub(text, 1, offset) .. pack(STAMP, at, count) .. sub(text, offset + STAMP_SIZE + 1)
	if number == floor(r.tail / PAGE) then
		r.open = text
	else
		setPage(r, number, text)
	end
	r.changed, r.room = true, nil
end

local function dropOldest(r)
	r.head, r.changed, r.room = r.head + 1, true, nil
	if r.head % PAGE == 0 then
		setPage(r, r.head / PAGE - 1, false)
	end
end

-- addPrevious changes the count of a calendar zone's last finished window, if a time lies in it.
local function addPrevious(r, window, at, count)
	if window.previousStart and at >= window.previousStart then
		r.previous, r.previousEnds = max(0, min(r.previous + count, MOST_COUNT)), window.start / 1e6
		amend(r)
	end
end

local function expire(r, window)
	if r.grant > 0 and r.grantEnds <= now then
		r.grant, r.grantEnds = 0, 0
		amend(r)
	end
	if r.previous > 0 and window.previousStart and r.previousEnds * 1e6 ~= window.start then
		r.previous = 0
		amend(r)
	end
	if r.at > 0 and (r.used == 0 or r.at < window.cutoff) then
		addPrevious(r, window, r.at, r.used)
		clear(r)
	end
	while r.head < r.tail do
		local at, count = stamp(r, r.head)
		if at >= window.cutoff and count > 0 then
			return
		end
		r.used = r.used - count
		dropOldest(r)
	end
	if r.at > 0 then
		clear(r)
	end
end

local function merges(r, window, last, at)
	if at <= last or window.mode == FIXED then
		return true
	end
	local slot = window.precision
	if window.mode == COUNTER then
		slot = window.length
	elseif r.tail - r.head >= LONG_LOG then
		slot = max(slot, ceil(window.length / LONG_LOG))
	end
	return slot > 0 and floor(last / slot) == floor(at / slot)
end

local function addStamp(r, window, at, count)
	if at < window.cutoff then
		return addPrevious(r, window, at, count)
	end
	count = min(count, MOST_COUNT - r.used)
	r.used, r.at = r.used + count, max(r.at, at)
	if r.head < r.tail then
		local last, lastCount = stamp(r, r.tail - 1)
		if lastCount == 0 or merges(r, window, last, at) then
			return setStamp(r, r.tail - 1, r.at, lastCount + count)
		end
	end
	setStamp(r, r.tail, at, count)
	r.tail = r.tail + 1
	if r.tail % PAGE == 0 then
		setPage(r, r.tail / PAGE - 1, r.open)
		r.open = nil
	end
end

local function popStamp(r)
	local at, count = stamp(r, r.tail - 1)
	if r.tail % PAGE == 0 then
		r.open = page(r, r.tail / PAGE - 1)
		setPage(r, r.tail / PAGE - 1, false)
	end
	r.tail, r.used = r.tail - 1, r.used - count
	r.open = sub(r.open, 1, r.tail % PAGE * STAMP_SIZE)
	r.at = r.head < r.tail and stamp(r, r.tail - 1) or 0
	return at, count
end

-- mergeStamps adds packed stamps, oldest first, each in its place among those of the log.
-- It leaves out the first skip requests.
local function mergeStamps(r, window, text, skip)
	local later = {} -- the log's own, newest first
	for offset = 1, #text, STAMP_SIZE do
		local at, count = unpack(STAMP, text, offset)
		at, count, skip = min(at, now), count - skip, max(0, skip - count)
		while window.mode ~= FIXED and r.head < r.tail and r.at > at do
			later[#later + 1] = { popStamp(r) }
		end
		while #later > 0 and later[#later][1] <= at do
			addStamp(r, window, spread(table.remove(later)))
		end
		if count > 0 then
			addStamp(r, window, at, count)
		end
	end
	for i = #later, 1, -1 do
		addStamp(r, window, spread(later[i]))
	end
end

-- removeStamp takes back requests from the oldest stamps that are no older than they are.
-- If their time is only an estimate, it also takes from earlier ones where it has to.
local function removeStamp(r, window, at, count, estimated)
	if at < window.cutoff then
		return addPrevious(r, window, at, -count)
	end
	local first = r.tail
	while first > r.head and stamp(r, first - 1) >= at do
		first = first - 1
	end
	local available = 0
	for i = first, estimated and r.tail - 1 or -1 do
		available = available + select(2, stamp(r, i))
	end
	while estimated and available < count and first > r.head do
		first = first - 1
		available = available + select(2, stamp(r, first))
	end
	for i = first, r.tail - 1 do
		local stampAt, stampCount = stamp(r, i)
		local taken = min(count, stampCount)
		setStamp(r, i, stampAt, stampCount - taken)
		r.used, count = r.used - taken, count - taken
		if count == 0 then
			break
		end
	end
	expire(r, window)
end

-- scale returns n × part / whole, rounded down, for part ≤ whole. A product too large for a
-- double is worked out a bit of n at a time.
local function scale(n, part, whole)
	if n * part < 2 ^ 53 then
		return floor(n * part / whole)
	end
	local quotient, remainder = 0, 0
	for bit = 31, 0, -1 do
		remainder = remainder * 2 + floor(n / 2 ^ bit) % 2 * part
		quotient = quotient * 2 + floor(remainder / whole)
		remainder = remainder % whole
	end
	return quotient
end

-- previous returns the time and count of a counter's requests in the window before this one.
-- A zone that was a log until lately has many such stamps, which become one.
local function previous(r, window)
	local at, count = stamp(r, r.head)
	if at >= window.start then
		return at, 0
	end
	while r.head + 1 < r.tail and stamp(r, r.head + 1) < window.start do
		dropOldest(r)
		local nextAt, nextCount = stamp(r, r.head)
		at, count = nextAt, count + nextCount
		setStamp(r, r.head, at, count)
	end
	return at, count
end

-- windowUse returns how much the key has used, and the time and count of its older requests:
-- all that the node needs to work out a wait. In a log they are those that must expire for no
-- more than room to be used, or else the oldest.
local function windowUse(r, window, room)
	if r.used == 0 or window.mode == FIXED then
		return r.used, r.at, r.used
	elseif window.mode == COUNTER then
		local at, count = previous(r, window)
		return r.used - scale(count, now - window.start, window.length), at, count
	end
	if r.room ~= room then
		local i, at, count = r.head, stamp(r, r.head)
		while room >= 0 and r.used - count > room do
			i = i + 1
			local nextAt, nextCount = stamp(r, i)
			at, count = nextAt, count + nextCount
		end
		r.room, r.olderAt, r.older = room, at, count
	end
	return r.used, r.olderAt, r.older
end

local function allStamps(r)
	local pages = {}
	for number = floor(r.head / PAGE), floor(r.tail / PAGE) do
		pages[#pages + 1] = page(r, number)
	end
	return sub(table.concat(pages), r.head % PAGE * STAMP_SIZE + 1)
end

-- coarsen merges a log's stamps into half as many slots, and returns how many pages that frees.
local function coarsen(zone, key)
	local r = load(key, zone, nil, nil)
	local pages, stamps = floor(r.tail / PAGE) - floor(r.head / PAGE), allStamps(r)
	if pages == 0 then
		return 0
	end
	local slots = max(PAGE / 2, floor((r.tail - r.head) / 2))
	clear(r)
	mergeStamps(r, { mode = LOG, length = zone.length, cutoff = zone.cutoff, precision = ceil(zone.length / slots) }, stamps, 0)
	save(r)
	return pages - floor(r.tail / PAGE)
end
