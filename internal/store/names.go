package store

import (
	"encoding/binary"
	"encoding/hex"

	"github.com/caddylimits/caddy-limits/internal/table"
)

// formatVersion is in every key's name. A new one would lose every stored count, so a record may only
// gain fields that older nodes pass over.
const formatVersion = "v1"

// partitions is how many Cluster slots the keys are spread over. They are few, because one call
// can only carry work for one slot.
const partitions = len(tags)

// tags[i] hashes to the middle of the i-th thirty-second of the slots.
var tags = [...]string{
	"6u", "by", "25", "f9", "0n", "db", "o2", "gg", "8c", "06", "4g", "4v", "ed", "m1", "fa", "2m",
	"k4", "ca", "4h", "x5", "63", "ez", "2s", "yk", "z6", "6k", "ab", "i7", "c9", "0p", "gy", "40",
}

// partitionOf is the same on every node and in every zone, so that one client's zones share a slot.
func partitionOf(key *table.Key) int {
	const golden = 0x9e3779b97f4a7c15
	mixed := binary.BigEndian.Uint64(key[:8])*golden ^ binary.BigEndian.Uint64(key[8:])
	return int((mixed ^ mixed>>32) * golden >> 32 * uint64(partitions) >> 32)
}

// recordID names what the store knows of one key of one zone.
type recordID struct {
	zone string
	key  table.Key
}

func (id *recordID) appendName(name []byte, prefix string) []byte {
	for _, part := range [...]string{prefix, ":" + formatVersion + ":{", tags[partitionOf(&id.key)], "}:", id.zone, ":"} {
		name = append(name, part...)
	}
	return hex.AppendEncode(name, id.key[:])
}

// keyName returns the name of a key in a partition that is no record.
func (l *Link) keyName(partition int, sort, name string) string {
	return l.prefix + ":" + formatVersion + ":{" + tags[partition] + "}:" + sort + ":" + name
}
