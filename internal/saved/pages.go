package saved

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/fnv"
	"io"
	"math"
)

// bbolt trusts its pages. Given damaged ones it may loop for ever, ask for all memory, write over
// live data or quietly go back one transaction. Its own Tx.Check runs in a goroutine where a memory
// fault cannot be caught, and ends the process in TestDamageIsNeverSilent. So the pages are checked
// here first, against version 2 of bbolt's layout.

const (
	pageHeaderSize   = 16 // id, type, number of elements, number of further pages
	elementSize      = 16
	bucketHeaderSize = 16 // root page, sequence

	branchPage   = 0x01
	leafPage     = 0x02
	freelistPage = 0x10

	bucketElement = 0x01
	noFreelist    = math.MaxUint64
	longFreelist  = math.MaxUint16 // the true length comes first in the list
)

var native = binary.NativeEndian

// metaPage is the start of each of the first two pages.
type metaPage struct {
	_        [pageHeaderSize + 16]byte
	Root     uint64
	_        uint64
	Freelist uint64
	Pages    uint64
	Tx       uint64
	Checksum uint64
}

type pageChecker struct {
	file     io.ReaderAt
	pageSize int64
	taken    []bool
}

// checkPages reports whether the pages form a tree and a free list that do not overlap. An offset
// that leads outside its page makes it panic, so it must run under guard.
func checkPages(file io.ReaderAt, fileSize, pageSize int64) error {
	var newest metaPage
	for id := range int64(2) {
		var meta metaPage
		raw := make([]byte, binary.Size(meta))
		if _, err := file.ReadAt(raw, id*pageSize); err != nil {
			return err
		}
		sum := fnv.New64a()
		sum.Write(raw[pageHeaderSize : len(raw)-8])
		if _, err := binary.Decode(raw, native, &meta); err != nil || meta.Checksum != sum.Sum64() {
			return fmt.Errorf("page %d fails its checksum", id)
		}
		if meta.Tx >= newest.Tx {
			newest = meta
		}
	}
	if newest.Pages > uint64(fileSize/pageSize) {
		return errors.New("its end is missing")
	}
	c := pageChecker{file, pageSize, make([]bool, newest.Pages)}
	c.taken[0], c.taken[1] = true, true
	if _, err := c.tree(newest.Root); err != nil || newest.Freelist == noFreelist {
		return err
	}
	return c.freelist(newest.Freelist)
}

func (c *pageChecker) take(id uint64) error {
	if id >= uint64(len(c.taken)) || c.taken[id] {
		return fmt.Errorf("page %d is missing or used twice", id)
	}
	c.taken[id] = true
	return nil
}

// read takes a page and those that it runs over into, and returns their bytes.
func (c *pageChecker) read(id uint64) ([]byte, error) {
	if err := c.take(id); err != nil {
		return nil, err
	}
	var header [pageHeaderSize]byte
	if _, err := c.file.ReadAt(header[:], int64(id)*c.pageSize); err != nil {
		return nil, err
	}
	if native.Uint64(header[:]) != id {
		return nil, fmt.Errorf("page %d has been overwritten", id)
	}
	further := uint64(native.Uint32(header[12:]))
	for i := range further {
		if err := c.take(id + 1 + i); err != nil {
			return nil, err
		}
	}
	page := make([]byte, int64(1+further)*c.pageSize)
	_, err := c.file.ReadAt(page, int64(id)*c.pageSize)
	return page, err
}

// tree checks a page and all below it, and returns its first key.
func (c *pageChecker) tree(id uint64) ([]byte, error) {
	page, err := c.read(id)
	if err != nil {
		return nil, err
	}
	return c.node(page)
}

func (c *pageChecker) node(page []byte) (first []byte, err error) {
	kind, count := native.Uint16(page[8:]), int(native.Uint16(page[10:]))
	if kind != leafPage && (kind != branchPage || count == 0) {
		return nil, errors.New("a page is of the wrong type")
	}
	var previous []byte
	for i := range count {
		check := c.leafElement
		if kind == branchPage {
			check = c.branchElement
		}
		key, err := check(page[pageHeaderSize+i*elementSize:])
		if err != nil {
			return nil, err
		}
		if bytes.Compare(previous, key) >= 0 {
			return nil, errors.New("a page's keys are out of order")
		}
		previous = key
		if i == 0 {
			first = key
		}
	}
	return first, nil
}

func (c *pageChecker) branchElement(element []byte) (key []byte, err error) {
	key = element[native.Uint32(element):][:native.Uint32(element[4:])]
	first, err := c.tree(native.Uint64(element[8:]))
	if err == nil && !bytes.Equal(first, key) {
		err = errors.New("a page is filed under the wrong key")
	}
	return key, err
}

func (c *pageChecker) leafElement(element []byte) (key []byte, err error) {
	data, keySize, valueSize := element[native.Uint32(element[4:]):], native.Uint32(element[8:]), native.Uint32(element[12:])
	key, value := data[:keySize], data[keySize:][:valueSize:valueSize]
	if native.Uint32(element)&bucketElement == 0 {
		return key, nil
	}
	if root := native.Uint64(value); root != 0 {
		_, err = c.tree(root)
	} else { // a small bucket's only page is in its value
		_, err = c.node(value[bucketHeaderSize:])
	}
	return key, err
}

func (c *pageChecker) freelist(id uint64) error {
	page, err := c.read(id)
	if err != nil {
		return err
	}
	if native.Uint16(page[8:]) != freelistPage {
		return errors.New("the list of free pages is missing")
	}
	count, list := uint64(native.Uint16(page[10:])), page[pageHeaderSize:]
	if count == longFreelist {
		count, list = native.Uint64(list), list[8:]
	}
	for i := range count {
		if err := c.take(native.Uint64(list[8*i:])); err != nil {
			return err
		}
	}
	return nil
}
