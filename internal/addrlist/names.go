package addrlist

import (
	"regexp"
	"strings"
)

// meaning is what the words in a name or a value say about the addresses near it.
type meaning uint16

const (
	anAddress meaning = 1 << iota
	rangeStart
	rangeEnd
	prefixLength
	versionNumber // 1.2.3.4 is no address there
	switchedOn

	allowed
	denied
	excepted // not part of the list

	verdicts = allowed | denied | excepted
)

var wordMeanings = func() map[string]meaning {
	meanings := map[string]meaning{}
	for m, words := range map[meaning]string{
		anAddress:     "ip ips ipv4 ipv6 address addresses addr ipaddress ipaddr cidr cidrs network networks netblock prefix prefixes subnet range route route6",
		rangeStart:    "first start from begin low min firstip startip ipstart ipfrom",
		rangeEnd:      "last end to stop high max broadcast lastip endip ipend ipto",
		prefixLength:  "mask netmask masklen subnet prefix prefixlen prefixlength cidr bits",
		versionNumber: "version",
		switchedOn:    "enabled active",
		allowed:       "allow allowed allowlist allowlisted whitelist whitelisted permit permitted accept trusted",
		denied:        "deny denied denylist block blocked blocklist blacklist blacklisted ban banned drop reject",
		excepted: "negate negated invert inverted exclude excluded excludes exclusions except exception exceptions exempt " +
			"nomatch ignore ignored disabled inactive remove removed deleted delisted expired revoked unban unbanned unblock unblocked",
	} {
		for word := range strings.FieldsSeq(words) {
			meanings[word] |= m
		}
	}
	return meanings
}()

// wordStart finds where a word starts inside a name such as "ipv4Prefix" or "IPAddress".
var wordStart = regexp.MustCompile(`([a-z0-9])([A-Z])|([A-Z])([A-Z][a-uw-z])`)

// meaningOfName reads the name of a column or a member.
func (r *listReader) meaningOfName(name string) meaning {
	const longestName, maxNames = 64, 1000
	m, known := r.names[name]
	if known || len(name) > longestName {
		return m
	}
	words := strings.FieldsFunc(strings.ToLower(wordStart.ReplaceAllString(name, "$1$3 $2$4")), func(c rune) bool {
		return (c < 'a' || c > 'z') && (c < '0' || c > '9')
	})
	for i, word := range words {
		if word != "block" || len(words) == 1 { // a "cidr_block" is only a range
			m |= wordMeanings[word]
		}
		if i > 0 { // such as "whiteList"
			m |= wordMeanings[words[i-1]+word]
		}
	}
	if len(r.names) < maxNames {
		r.names[name] = m
	}
	return m
}

// verdictOfWord returns what a value such as "allow" or "removed" says.
func verdictOfWord(word string) meaning {
	const shortest, longest = 3, 12
	if len(word) < shortest || len(word) > longest || startsWithDigit(word) {
		return 0
	}
	return wordMeanings[strings.ToLower(word)] & verdicts
}

// verdictOfField returns what a field such as action=allow, negated=1 or enabled=false says.
func verdictOfField(name meaning, value string) meaning {
	if name&(verdicts|switchedOn) == 0 {
		return verdictOfWord(value)
	}
	switch strings.ToLower(value) {
	case "1", "true", "t", "yes", "y", "on":
		return name & verdicts
	case "0", "false", "f", "no", "n", "off":
		switch {
		case name&switchedOn != 0:
			return excepted
		case name&(allowed|denied) != 0:
			return name&(allowed|denied) ^ (allowed | denied)
		}
	}
	return verdictOfWord(value)
}
