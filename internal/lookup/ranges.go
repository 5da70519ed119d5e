package lookup

import (
	"fmt"
	"slices"
	"sort"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/addrlist"
)

// rangeTable is a geo block in ranges mode. Like nginx it cuts each range at
// every /16 and checks overlaps and deletions piece by piece.
type rangeTable struct {
	blocks [][]piece // by /16, each sorted; nil once sealed

	pieces []piece // all blocks, once sealed
	starts []int32 // where each block begins in pieces
}

type piece struct {
	first, last uint32
	value       int
}

const (
	blockBits  = 16
	blockCount = 1 << (32 - blockBits)
	blockMask  = 1<<blockBits - 1
)

func parseRange(text string) (first, last uint32, err error) {
	firstText, lastText, _ := strings.Cut(text, "-")
	firstAddr, _ := addrlist.ParseAddr(firstText)
	lastAddr, _ := addrlist.ParseAddr(lastText)
	if !firstAddr.Is4() || !lastAddr.Is4() || lastAddr.Less(firstAddr) {
		return 0, 0, fmt.Errorf(`invalid range %q; under "ranges", write two IPv4 addresses in order, as in 192.0.2.0-192.0.2.255`, text)
	}
	return addrlist.IPv4Number(firstAddr), addrlist.IPv4Number(lastAddr), nil
}

// eachPiece calls visit with every piece of a range and the block it falls in.
func (t *rangeTable) eachPiece(text string, visit func(block *[]piece, p piece) error) error {
	first, last, err := parseRange(text)
	if err != nil {
		return err
	}
	if t.blocks == nil {
		t.blocks = make([][]piece, blockCount)
	}
	for n := first >> blockBits; n <= last>>blockBits && err == nil; n++ {
		err = visit(&t.blocks[n], piece{first: max(first, n<<blockBits), last: min(last, n<<blockBits|blockMask)})
	}
	return err
}

// add takes a range that is apart from the others or lies within one of them.
func (t *rangeTable) add(text string, value int) (warning string, err error) {
	err = t.eachPiece(text, func(block *[]piece, p piece) error {
		p.value = value
		i := lastStartingBy(*block, p.last)
		if i < 0 || (*block)[i].last < p.first {
			*block = slices.Insert(*block, i+1, p)
			return nil
		}
		old := (*block)[i]
		if p.first < old.first || p.last > old.last {
			return fmt.Errorf("range %q overlaps an earlier one; a range may only lie wholly inside an earlier one, so write the wider first", text)
		}
		parts := make([]piece, 0, 3)
		if old.first < p.first {
			parts = append(parts, piece{old.first, p.first - 1, old.value})
		}
		parts = append(parts, p)
		if p.last < old.last {
			parts = append(parts, piece{p.last + 1, old.last, old.value})
		}
		if len(parts) == 1 && warning == "" {
			warning = fmt.Sprintf("duplicate range %q; the later value is used", text)
		}
		*block = slices.Replace(*block, i, i+1, parts...)
		return nil
	})
	return warning, err
}

func (t *rangeTable) delete(text string) (warning string, err error) {
	err = t.eachPiece(text, func(block *[]piece, p piece) error {
		if i := lastStartingBy(*block, p.first); i >= 0 && (*block)[i].first == p.first && (*block)[i].last == p.last {
			*block = slices.Delete(*block, i, i+1)
		} else if warning == "" {
			warning = fmt.Sprintf("no address range %q to delete", text)
		}
		return nil
	})
	return warning, err
}

func (t *rangeTable) seal() {
	if t.starts != nil {
		return
	}
	t.pieces, t.starts = slices.Concat(t.blocks...), make([]int32, blockCount+1)
	for n, block := range t.blocks {
		t.starts[n+1] = t.starts[n] + int32(len(block))
	}
	t.blocks = nil
}

func (t *rangeTable) find(address uint32) (value int, ok bool) {
	n := address >> blockBits
	block := t.pieces[t.starts[n]:t.starts[n+1]]
	if i := lastStartingBy(block, address); i >= 0 && address <= block[i].last {
		return block[i].value, true
	}
	return 0, false
}

// lastStartingBy returns the last piece that starts at address or before, or -1.
func lastStartingBy(block []piece, address uint32) int {
	return sort.Search(len(block), func(i int) bool { return block[i].first > address }) - 1
}
