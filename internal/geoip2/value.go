package geoip2

import (
	"fmt"
	"math"
	"strconv"
	"sync"

	"github.com/oschwald/maxminddb-golang/v2"
	"github.com/oschwald/maxminddb-golang/v2/mmdbdata"
)

// recordStart receives a cursor at the start of a record, and decodes nothing. Walking from
// there allocates nothing, unlike decoding into a value of unknown type.
type recordStart struct{ cursor mmdbdata.Cursor }

func (s *recordStart) UnmarshalMaxMindDBCursor(cursor mmdbdata.Cursor) (mmdbdata.Cursor, error) {
	s.cursor = cursor
	return cursor.Skip()
}

var recordStarts = sync.Pool{New: func() any { return new(recordStart) }}

func appendValue(dst []byte, record maxminddb.Result, path Path) (_ []byte, found bool, err error) {
	if !record.Found() {
		return dst, false, record.Err()
	}
	start := recordStarts.Get().(*recordStart)
	err = record.Decode(start)
	cursor := start.cursor
	*start = recordStart{} // the pool must not keep an old database alive
	recordStarts.Put(start)
	if err != nil {
		return dst, false, err
	}
	for _, step := range path {
		if cursor, found, err = descend(cursor, step); !found {
			return dst, false, err
		}
	}
	return appendScalar(dst, cursor)
}

// descend moves to a map's value or an array's item.
func descend(cursor mmdbdata.Cursor, step string) (_ mmdbdata.Cursor, found bool, _ error) {
	kind, err := cursor.Kind()
	switch {
	case err == nil && kind == mmdbdata.KindMap:
		return valueOf(cursor, step)
	case err == nil && kind == mmdbdata.KindSlice:
		return itemOf(cursor, step)
	}
	return cursor, false, err
}

func valueOf(cursor mmdbdata.Cursor, key string) (_ mmdbdata.Cursor, found bool, _ error) {
	entries, err := cursor.Map()
	for next := (mmdbdata.Cursor{}); err == nil; {
		name, value, ok := entries.Next(next)
		if !ok || string(name) == key {
			return value, ok, entries.Err()
		}
		next, err = value.Skip()
	}
	return cursor, false, err
}

// itemOf counts a negative index from the end.
func itemOf(cursor mmdbdata.Cursor, step string) (_ mmdbdata.Cursor, found bool, _ error) {
	wanted, err := strconv.Atoi(step)
	if err != nil {
		return cursor, false, nil //nolint:nilerr // an array has no such item
	}
	items, err := cursor.Slice()
	if err == nil && wanted < 0 {
		var size uint
		size, err = items.Size()
		wanted += int(size)
	}
	for next := (mmdbdata.Cursor{}); err == nil; {
		index, item, ok := items.Next(next)
		if !ok || int(index) == wanted {
			return item, ok, items.Err()
		}
		next, err = item.Skip()
	}
	return cursor, false, err
}

// appendScalar finds nothing in a map or an array.
func appendScalar(dst []byte, cursor mmdbdata.Cursor) (_ []byte, found bool, _ error) {
	kind, err := cursor.Kind()
	if err != nil {
		return dst, false, err
	}
	switch kind {
	case mmdbdata.KindString:
		text, _, err := cursor.ReadString()
		return append(dst, text...), err == nil, err
	case mmdbdata.KindBytes:
		data, _, err := cursor.ReadBytes()
		return append(dst, data...), err == nil, err
	case mmdbdata.KindBool:
		set, _, err := cursor.ReadBool()
		if set {
			return append(dst, '1'), true, nil
		}
		return append(dst, '0'), err == nil, err
	case mmdbdata.KindFloat32, mmdbdata.KindFloat64:
		number, _, err := cursor.ReadFloat()
		// nginx rounds a half away from zero, and strconv to the even digit.
		return strconv.AppendFloat(dst, math.Round(number*1e5)/1e5, 'f', 5, 64), err == nil, err
	case mmdbdata.KindInt32:
		number, _, err := cursor.ReadInt32()
		return strconv.AppendInt(dst, int64(number), 10), err == nil, err
	case mmdbdata.KindUint16, mmdbdata.KindUint32, mmdbdata.KindUint64:
		number, _, err := cursor.ReadUint()
		return strconv.AppendUint(dst, number, 10), err == nil, err
	case mmdbdata.KindUint128:
		high, low, _, err := cursor.ReadUint128()
		return fmt.Appendf(dst, "0x%016x%016x", high, low), err == nil, err
	default:
		return dst, false, nil
	}
}
