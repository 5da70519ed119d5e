package addrlist

import (
	"fmt"
	"math/bits"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// A record is a table's row, or the plain members of a JSON object. One rule reads both: a value
// that is an address is an entry, and the names around it may change or contradict that.

// field is a cell or a member.
type field struct {
	name, value string
	meaning     meaning // of the name
}

func (r *listReader) field(name, value string) field {
	return field{name, strings.TrimSpace(value), r.meaningOfName(name)}
}

// entryContext is what the record and the objects around it say about an address.
type entryContext struct {
	met  termSet // the terms of pick= that hold
	mark mark
}

// mark is what the list itself says of some entries, such as "allow" or "removed", and the field
// or name that says so.
type mark struct {
	verdict     meaning
	name, value string
}

func (m mark) String() string {
	if m.name != "" && m.value != "" {
		return quote(m.name + "=" + m.value)
	}
	return quote(m.name + m.value)
}

// with adds what a field says. A field that pick= asks for sets no mark, since the user chose it.
func (r *listReader) with(s entryContext, f field) entryContext {
	met := r.Pick.byValue(f.name, f.value)
	s.met |= met
	if verdict := verdictOfField(f.meaning, f.value); verdict != 0 && met == 0 && s.mark.verdict&(excepted|r.opposite()) == 0 {
		s.mark = mark{verdict, f.name, f.value}
	}
	return s
}

// opposite returns the verdict that contradicts the line that loads the list.
func (r *listReader) opposite() meaning {
	if r.Verb == "allow" {
		return denied
	}
	return allowed
}

// accept notes that an entry is about to be added. It refuses one that the list sets apart from the others.
func (r *listReader) accept(s entryContext) error {
	r.picked |= s.met
	switch {
	case s.mark.verdict&excepted != 0:
		return fmt.Errorf("%s may take this entry out of the list; choose the entries that are meant with pick=", s.mark)
	case s.mark.verdict&r.opposite() != 0:
		return fmt.Errorf("%s marks this entry as the opposite of what the list is loaded for; choose the entries that are meant with pick=, or split the list", s.mark)
	}
	return nil
}

// addRecord adds a record's entry. It reports whether pick= keeps any field, and whether it added one.
func (r *listReader) addRecord(fields []field, s entryContext) (kept, added bool, err error) {
	var buffer [4]field
	addresses, chosen := buffer[:0], s.met
	for _, f := range fields {
		met := s.met | r.Pick.byName(r.outer, f.name)
		if !r.Pick.keeps(met) {
			continue
		}
		kept = true
		if f.meaning&versionNumber == 0 && isEntry(f.value) {
			addresses, chosen = append(addresses, f), chosen|met
		}
	}
	if len(addresses) == 0 {
		return kept, false, r.checkNoBrokenAddress(fields, s)
	}
	named := chosen != s.met
	s.met = chosen
	if addresses, err = r.entriesOf(addresses, fields, named); err != nil {
		return true, false, err
	}
	for _, f := range addresses {
		entry := s
		if f.meaning&verdicts != 0 && !named {
			entry.mark = mark{verdict: f.meaning & verdicts, name: f.name}
		}
		if err := r.accept(entry); err != nil {
			return true, false, err
		}
		if err := r.addEntry(f.value); err != nil {
			return true, false, err
		}
	}
	return true, true, nil
}

// entriesOf works out what a record's addresses stand for. named is set if pick= chose them by name.
func (r *listReader) entriesOf(addresses, fields []field, named bool) ([]field, error) {
	if len(addresses) > 1 {
		addresses = slices.DeleteFunc(addresses, func(f field) bool { return f.meaning&prefixLength != 0 && IsNetmask(f.value) })
	}
	if i := slices.IndexFunc(addresses, func(f field) bool { return describesAll(f.value, addresses) }); i >= 0 {
		return addresses[i : i+1], nil
	}
	switch {
	case len(addresses) == 1:
		var err error
		addresses[0].value, err = completeAddress(addresses[0], fields, named)
		return addresses, err
	case len(addresses) == 2 && isRange(addresses[0], addresses[1]):
		addresses[0].value += "-" + addresses[1].value
		return addresses[:1], nil
	case len(addresses) == 2 && isRange(addresses[1], addresses[0]):
		addresses[1].value += "-" + addresses[0].value
		return addresses[1:], nil
	case named, len(addresses) == 0, len(addresses) == 2 && isOneOfEachFamily(addresses[0], addresses[1]):
		return addresses, nil
	}
	for _, name := range r.entryNames {
		if i := slices.IndexFunc(addresses, func(f field) bool { return f.name == name }); i >= 0 {
			return r.entriesOf(addresses[i:i+1], fields, false)
		}
	}
	return nil, fmt.Errorf("%s and %s both hold an address; choose with pick=NAME, or name them first and last if they are a range",
		quote(addresses[0].name), quote(addresses[1].name))
}

// describesAll reports whether text is a CIDR range, and the fields only repeat it or give its ends.
func describesAll(text string, fields []field) bool {
	prefix, ok := parsePrefix(text)
	return ok && strings.Contains(text, "/") && !slices.ContainsFunc(fields, func(f field) bool {
		addr, _ := ParseAddr(f.value)
		return f.value != text && addr != prefix.Addr() && addr != lastAddr(prefix)
	})
}

func isRange(first, last field) bool {
	return first.meaning&(rangeStart|anAddress) != 0 && first.meaning&rangeEnd == 0 && last.meaning&rangeEnd != 0 &&
		isAddr(first.value) && isAddr(last.value)
}

func isOneOfEachFamily(a, b field) bool {
	return strings.Contains(a.value, ":") != strings.Contains(b.value, ":") && strings.Contains(a.name+b.name, "6")
}

// completeAddress joins a lone address with a prefix length from another field.
func completeAddress(address field, fields []field, named bool) (string, error) {
	addr, bare := ParseAddr(address.value)
	if !bare {
		return address.value, nil
	}
	hasEnd := false
	for _, f := range fields {
		length, isLength := parseLength(f.value)
		switch {
		case f == address:
		case f.meaning&prefixLength != 0 && isLength:
			prefix := netip.PrefixFrom(addr, length)
			if prefix.IsValid() && prefix == prefix.Masked() {
				return prefix.String(), nil
			}
			if !named {
				return "", fmt.Errorf("%s is not the start of a network with %s=%s; for the address alone, write pick=%s", addr, quote(f.name), f.value, address.name)
			}
		case f.meaning&(rangeEnd|prefixLength) != 0 && brokenAddress.MatchString(f.value):
			return "", notARange(f.value)
		case f.meaning&rangeEnd != 0 && f.value == "":
			hasEnd = true
		}
	}
	// "ip_address" alone is an address, but "start" with a count or nothing beside it is half of a range.
	if address.meaning&(rangeStart|rangeEnd) != 0 && !hasEnd && !named {
		return "", fmt.Errorf("%s is one end of a range whose other end is missing; for the address alone, write pick=%s", quote(address.name), address.name)
	}
	return address.value, nil
}

// parseLength reads "24", "/24" or "255.255.255.0".
func parseLength(text string) (length int, ok bool) {
	if IsNetmask(text) {
		mask, _ := ParseIPv4(text)
		return bits.OnesCount32(mask), true
	}
	if text = strings.TrimPrefix(text, "/"); !startsWithDigit(text) || len(text) > 3 {
		return 0, false
	}
	length, err := strconv.Atoi(text)
	return length, err == nil
}

// IsNetmask reports whether text is a dotted mask of eight bits or more, such as 255.255.255.0.
func IsNetmask(text string) bool {
	mask, ok := ParseIPv4(text)
	return ok && mask>>24 == 0xFF && ^mask&(^mask+1) == 0
}

// brokenAddress matches text that was meant as an address: one that is mistyped, or has a port or more after it.
var brokenAddress = regexp.MustCompile(`^!?(\d{1,3}(\.(\d{1,3}|\*)){3}($|[-/:,; ])|\[[[:xdigit:]:.]+\]|[[:xdigit:]:]*::[[:xdigit:]:]*($|[/,; ]))`)

// checkNoBrokenAddress keeps a record that has no entry from being passed over if it was meant to have one.
func (r *listReader) checkNoBrokenAddress(fields []field, s entryContext) error {
	for _, f := range fields {
		meant := f.value != "" && slices.Contains(r.entryNames, f.name) || f.meaning&versionNumber == 0 && brokenAddress.MatchString(f.value)
		if meant && r.Pick.keeps(s.met|r.Pick.byName(r.outer, f.name)) {
			return notARange(f.value)
		}
	}
	return nil
}

// isEntry reports whether text is an address, a CIDR range or FIRST-LAST.
func isEntry(text string) bool {
	if first, last, isSpan := strings.Cut(text, "-"); isSpan {
		return isAddr(strings.TrimSpace(first)) && isAddr(strings.TrimSpace(last))
	}
	_, ok := parsePrefix(text)
	return ok
}
