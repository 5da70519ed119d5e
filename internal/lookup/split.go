package lookup

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"
)

// wholeShare is 100%, in hundredths of a percent.
const wholeShare = 10_000

// Split divides texts among groups by their hash, exactly as nginx's split_clients does. The zero
// value has no group. Once all are added, many goroutines may call Find.
type Split struct {
	ends  []uint64 // by group, the first hash that is past it
	total uint64   // of the shares
}

var percentage = regexp.MustCompile(`^(\d*)(?:\.(\d{0,2}))?%$`)

// Add adds the next group. Its share is a percentage, or "*" for the rest.
func (s *Split) Add(share string) error {
	if share == "*" {
		s.ends, s.total = append(s.ends, math.MaxUint32+1), wholeShare
		return nil
	}
	var hundredths uint64
	if digits := percentage.FindStringSubmatch(share); digits != nil {
		// A number that is too large comes out as the largest, which the total then refuses.
		hundredths, _ = strconv.ParseUint(digits[1]+(digits[2] + "00")[:2], 10, 32)
	}
	if hundredths == 0 {
		return fmt.Errorf("%.40q is neither * nor a percentage above 0 with at most two decimals, such as 0.5%%", share)
	}
	if s.total+hundredths > wholeShare {
		return errors.New("the percentages add up to more than 100%, with * counting as all the rest")
	}
	// nginx rounds each share down by itself, so even 100% leaves a few hashes in no group.
	end := hundredths * math.MaxUint32 / wholeShare
	if len(s.ends) > 0 {
		end += s.ends[len(s.ends)-1]
	}
	s.ends, s.total = append(s.ends, end), s.total+hundredths
	return nil
}

// Find returns the number of the text's group, counted from 0.
func (s *Split) Find(text []byte) (group int, found bool) {
	hash := uint64(murmurHash2(text))
	for group, end := range s.ends {
		if hash < end {
			return group, true
		}
	}
	return 0, false
}

// murmurHash2 is Austin Appleby's 32-bit MurmurHash2, with a seed of 0.
func murmurHash2(text []byte) uint32 {
	const multiplier = 0x5bd1e995
	hash := uint32(len(text))
	for ; len(text) >= 4; text = text[4:] {
		word := binary.LittleEndian.Uint32(text) * multiplier
		hash = hash*multiplier ^ (word^word>>24)*multiplier
	}
	if len(text) > 0 {
		var tail [4]byte
		copy(tail[:], text)
		hash = (hash ^ binary.LittleEndian.Uint32(tail[:])) * multiplier
	}
	hash = (hash ^ hash>>13) * multiplier
	return hash ^ hash>>15
}
