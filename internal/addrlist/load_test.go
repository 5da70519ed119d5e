package addrlist

import (
	"compress/gzip"
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/caddylimits/caddy-limits/internal/follow"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func write(t testing.TB, path, text string) string {
	t.Helper()
	must(t, os.WriteFile(path, []byte(text), 0o644))
	return path
}

func parse(text string) (*Set, error) { return Parse("list", follow.Text{Content: text}, Options{}) }

func zipped(t *testing.T, text string) string {
	var packed strings.Builder
	writer := gzip.NewWriter(&packed)
	_, err := writer.Write([]byte(text))
	must(t, errors.Join(err, writer.Close()))
	return packed.String()
}

// formats all spell 192.0.2.0/25 and 198.51.100.7.
var formats = map[string]string{
	"plain":         "192.0.2.0/25\n198.51.100.7",
	"comments":      "# 名单\n\n  192.0.2.0/25 # was 10.0.0.1\n// other\n198.51.100.7#x\n",
	"joined":        "192.0.2.0/25\n\uFEFF198.51.100.7\n",
	"scores":        "192.0.2.0/25\t10\n198.51.100.7\t3\n",
	"semicolons":    "; list\n192.0.2.0/25 ; SBL1 seen from 10.0.0.1\n198.51.100.7;\n",
	"notes":         "192.0.2.0/25 - a scanner\n198.51.100.7 spam, since 12:30\n",
	"ranges":        "192.0.2.0-192.0.2.127\n198.51.100.7 -198.51.100.7\n",
	"ipfilter":      "192.000.002.000 - 192.000.002.127 , 000 , Some-name\n198.051.100.007- 198.051.100.007 , 000 , x\n",
	"csv":           "192.0.2.0,192.0.2.127,A host,http://example.com/\n198.51.100.7, 198.51.100.7,B\n",
	"csv header":    "\"first\",\"last\",\"name\"\n\"192.0.2.0\",\"192.0.2.127\",\"A, Inc\"\n198.51.100.7,,B\n",
	"csv pairs":     "first,last\n192.0.2.0,192.0.2.127\n198.51.100.7,198.51.100.7",
	"one column":    "IP\n192.0.2.0/25\n198.51.100.7\n",
	"json lines":    "{\"cidr\":\"192.0.2.0/25\",\"rir\":\"x\"}\n{\"ip\":\"198.51.100.7\"}\n{\"type\":\"metadata\",\"records\":2}\n",
	"json array":    "[\n \"192.0.2.0/25\",\n {\"ip\": \"198.51.100.7\"}\n]\n",
	"deny":          "deny 192.0.2.0/25;  # spam; lots\ndeny\t198.51.100.7\n",
	"deny inline":   "deny 192.0.2.0/25;deny '198.51.100.7' ;",
	"deny spread":   "deny # first\n\n 192.0.2.0/25\n;\ndeny 198.51.100.7;",
	"empty rows":    "192.0.2.0/25,a\n,\n198.51.100.7,b\n",
	"second column": "# feed\n\"seen\",\"dst_ip\"\n\"2027-01-01 00:00\",\"192.0.2.0/25\"\n,\nseen,dst_ip\nx,198.51.100.7 # note\n",
	"title":         "Our list\n\nname;Start IP;End IP\n\"a;\nb\";192.0.2.0;192.0.2.127\n;198.51.100.7;198.51.100.7\n",
	"tabs":          "Start\tEnd\tNetmask\tName\n192.0.2.0\t192.0.2.127\t25\tA, Inc\n198.51.100.7\t198.51.100.7\t32\t\n",
	"blanks":        "network   netmask\n192.0.2.0   255.255.255.128\n198.51.100.7   32\n",
	"long name":     "IP address\n192.0.2.0 - 192.0.2.127\n198.51.100.7\n",
	"spelled out":   "192.0.2.0\t192.0.2.127\t25\t300\tA\n198.51.100.7\t198.51.100.7\t32\n",
	"labels":        "Node 01\nPublished 2027-01-01 00:00:00\nExitAddress 192.0.2.0/25 2027-01-01 01:02:03\nNode 02\nExitAddress 198.51.100.7\n",
	"levels":        "192.0.2.0 - 192.0.2.127 , 000 , a\n10.0.0.0 - 10.0.0.9 , 200 , b\n198.51.100.7 - 198.51.100.7 , 127 , c\n",
	"geo":           "192.0.2.0/25 1;\n198.51.100.7 1;\n",
	"json nested":   `{"version":"1.0.0.0","at":"2027-01-01T00:00:00","v":[{"p":{"ranges":["192.0.2.0/25"]}},{"ipv4Prefix":"198.51.100.7/32"}],"urls":["a.example"]}`,
	"json repeats":  `[{"network":"192.0.2.0","mask_len":25,"cidr":"192.0.2.0\/25","mask":"255.255.255.128"},{"ip":"198.51.100.7","by":"10.0.0.1"}]`,
	"json parts":    `[{"ip":"192.0.2.0","subnet":25,"negated":"0"},{"endAddress":"198.51.100.7","startAddress":"198.51.100.7"}]`,
	"json names":    `{"192.0.2.0/25":{"by":"10.0.0.1"},"198.51.100.7":3}`,
	"deny late":     "deny 192.0.2.0/25\n; deny 198.51.100.7;",
}

func TestFormats(t *testing.T) {
	for name, text := range formats {
		crlf := strings.ReplaceAll(text, "\n", "\r\n")
		utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(crlf)
		must(t, err)
		for _, saved := range []string{text, "\uFEFF" + crlf, utf16, zipped(t, crlf)} {
			list, err := Open(write(t, t.TempDir()+"/list", saved), Options{Verb: "deny"})
			if err != nil {
				t.Errorf("%s: %v", name, err)
				break
			}
			set := list.Current()
			want := []uint64{0xC0000200_C000027F, 0xC6336407_C6336407}
			if !slices.Equal(set.ipv4.items, want) || set.Len() != 2 || set.Warnings() != nil {
				t.Errorf("%s: %x, %d entries, warnings %q", name, set.ipv4.items, set.Len(), set.Warnings())
			}
		}
	}
}

func TestIPv6AndAll(t *testing.T) {
	for text, want := range map[string][2]bool{
		"2001:db8::-2001:db8::ffff": {true, false},
		"2001:db8::,2001:db8::4,x":  {false, false},
		"::ffff:192.0.2.1":          {false, true},
		"allow all;":                {true, true},
		"# nobody":                  {false, false},
		"[]":                        {false, false},
	} {
		set, err := parse(text)
		must(t, err)
		if got := [2]bool{set.Contains(netip.MustParseAddr("2001:db8::5")), set.Contains(netip.MustParseAddr("192.0.2.1"))}; got != want {
			t.Errorf("%s: %v", text, got)
		}
	}
}

var faults = map[string]string{
	"192.0.2.1\n192.0.2.300":            `list:2: "192.0.2.300" is not an address or CIDR range`,
	"192.0.2.300,x\n192.0.2.1":          `list:1: "192.0.2.300" is not`,
	"example.com\n192.0.2.1":            `list:1: "example.com" is not`,
	"<html>\n<body>":                    `list:1: "<html>" is not`,
	"Sorry, try later\n":                `list:1: "Sorry, try later" is not`,
	"192.0.2.0 /24":                     `list:1: "192.0.2.0 /24" is not`,
	"192.0.2.1 -":                       `list:1: "192.0.2.1-" is not`,
	"192.0.2.1 - 200":                   `list:1: "192.0.2.1-200" is not`,
	"192.0.2.1,192.0.2.300,x":           `list:1: "192.0.2.1-192.0.2.300" is not`,
	"192.0.2.9-192.0.2.1":               "runs backwards",
	"192.0.2.1, 198.51.100.1":           "could be two addresses or a range",
	"192.0.2.9-::1":                     "mixes IPv4 and IPv6",
	"192.0.2.1 192.0.2.9":               `"192.0.2.9" is a second address`,
	"192.0.2.0 255.255.255.0":           "second address",
	"192.0.2.1;192.0.2.9":               "second address",
	"192.0.2.0/24,10.0.0.0/8":           "second address",
	"192.0.2.1,192.0.2.2,192.0.2.3":     "second address",
	"deny 192.0.2.1 192.0.2.2;":         `expected "deny"`,
	"deny 192.0.2.1;\n192.0.2.2":        `list:2: expected "deny"`,
	"192.0.2.1\ndeny 192.0.2.2;":        "list:2: \"deny\" follows bare addresses",
	"allow 192.0.2.1;\n\ndeny all;":     "list:3: the file has both allow and deny lines, whose order matters; use include",
	"deny\n":                            `"" is not`,
	"[\"192.0.2.1\",\n\"x\"]":           `list:2: "x" is not`,
	"[\"192.0.2.1\"":                    "invalid JSON",
	"[\"192.0.2.1\"]\n192.0.2.2":        "list:2: invalid JSON",
	"{\"cidr\":\"192.0.2.1\"}\n{\"cid":  "list:2: invalid JSON",
	"{\"error\":\"too many requests\"}": "the JSON reports an error",

	`{"message":"try later"}`:                                    "holds no address",
	`{"error":"slow down","ip":"192.0.2.1"}`:                     "reports an error",
	`{"client":"192.0.2.1","data":["192.0.2.2"]}`:                "more than one place",
	`{"meta":{"client":"192.0.2.1"},"data":["192.0.2.2"]}`:       "stands apart",
	`[{"src":"192.0.2.1","dst":"192.0.2.2"}]`:                    `"src" and "dst" both hold an address`,
	`[{"src":{"ip":"192.0.2.1"},"dst":{"ip":"192.0.2.2"}}]`:      "more than one place",
	`[{"ip":"192.0.2.1","negated":"1"}]`:                         `"negated=1" may take this entry out`,
	`[{"enabled":false,"ips":["192.0.2.1"]}]`:                    `"enabled=false" may take`,
	`{"ips":["192.0.2.0/24"],"except":["192.0.2.1"]}`:            `"except" may take`,
	`{"192.0.2.1":true,"192.0.2.2":false}`:                       "may take",
	"{\"deny\":[\"192.0.2.1\"],\n\"whiteList\":[\"192.0.2.2\"]}": `list:2: "whiteList" marks this entry`,
	`[{"ip":"192.0.2.9","mask":24}]`:                             "not the start of a network",
	`[{"start":"192.0.2.0","count":256}]`:                        "other end is missing",
	`[["192.0.2.0","192.0.2.9"]]`:                                "could be two addresses or a range",
	`[["192.0.2.0",24]]`:                                         `"24" is not`,
	`{"a":["192.0.2.1"],"b":["192.0.2.2:80"]}`:                   `"192.0.2.2:80" is not`,
	`[{"p":"192.0.2.1"},{"p":"192.0.2.300"}]`:                    `"192.0.2.300" is not`,
	`[{"ip":"192.0.2.1"},{"ip":"example.com"}]`:                  `"example.com" is not`,
	strings.Repeat("[", 40) + strings.Repeat("]", 40):            "nested more than",

	"src_ip,dst_ip\n192.0.2.0,192.0.2.9":                         `list:2: "src_ip" and "dst_ip" both hold`,
	"ip,action\n192.0.2.1,deny\n192.0.2.2,Allow\n":               `list:3: "action=Allow" marks this entry`,
	"ip,gateway\n192.0.2.1,\n,192.0.2.2\n":                       `list:3: "" is not an address or CIDR range, in the column "ip"`,
	"first,last\n192.0.2.1,192.0.2.300\n":                        `"192.0.2.300" is not`,
	"first,last\n192.0.2.1,3\n":                                  "other end is missing",
	"ip,note\n192.0.2.1,\"open\n192.0.2.2,x\n":                   "close the quote",
	"192.0.2.1,deny\n192.0.2.2,allow\n":                          `list:2: "allow" marks`,
	"192.0.2.0/24 0;\n198.51.100.0/24 1;\n":                      "list:2: the entries have different values",
	"192.0.2.0,24\n198.51.100.7,32\n":                            "list:1: \"192.0.2.0,24\" could be a network",
	"192.0.2.0 192.0.2.9 24":                                     "second address",
	"192.0.2.0/24\n192.0.2.1 nomatch\n":                          "may take this entry out",
	"# note\n[\"192.0.2.1\", \"::1\"]":                           "takes no comment",
	"2027-01-01,192.0.2.1\n":                                     "add a row of column names",
	"Order Allow,Deny\nAllow from all\nDeny from 192.0.2.0/24\n": "is not",
	"Address 192.0.2.1\nGateway 192.0.2.2\n":                     "both label an address",
	"10.0.0.0/8\n192.0.2.0/2":                                    "list:2: the last line may be only half written",
}

func TestFaults(t *testing.T) {
	for text, want := range faults {
		if _, err := parse(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %s", text, err, want)
		}
	}
	if _, err := parse(strings.Repeat("x", 1<<20)); err == nil || len(err.Error()) > 200 {
		t.Error("a long line is not cut short in the message")
	}
	if _, err := parse("ip,name\n192.0.2.1,a\n192.0.2.2" + strings.Repeat(",", 2*maxRowLength)); err == nil || !strings.Contains(err.Error(), "list:3: a row is longer") {
		t.Errorf("an endless row: %v", err)
	}
	if _, err := parse(" \n\t\n"); !errors.Is(err, ErrEmpty) {
		t.Errorf("white space: %v", err)
	}
	if _, err := Open(t.TempDir()+"/none", Options{}); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("no file: %v", err)
	}
}

func TestHostBitWarningsAreBounded(t *testing.T) {
	set, err := parse("# x\n" + strings.Repeat("192.0.2.1/24\n", 25))
	must(t, err)
	warnings := set.Warnings()
	if len(warnings) != maxWarnings+1 ||
		warnings[0] != "list:2: low address bits of 192.0.2.1/24 are meaningless; it is read as 192.0.2.0/24" ||
		warnings[maxWarnings] != "list: 15 more warnings are not shown" {
		t.Errorf("%q", warnings)
	}
}

func TestPick(t *testing.T) {
	const cloud = `{"hooks":["10.0.0.1"],"web":{"hooks":["10.0.0.2"]},"except":["10.0.0.3"],"values":[
		{"p":{"list":["10.0.0.4"]},"service":"CDN","region":"eu"},
		{"cidr":"10.0.0.5","service":"CDN","region":"us","tags":["x","y"]},
		{"cidr":"10.0.0.6","service":"DB","region":"eu","negated":true}]}`
	const table = "src,dst,action\n10.0.0.1,10.0.0.2,deny\n10.0.0.3,10.0.0.4,allow\n"
	for _, c := range [][3]string{
		{cloud, "hooks", "12"}, {cloud, "web.hooks", "2"}, {cloud, "web,except", "23"}, {cloud, "Service=cdn", "45"},
		{cloud, "service=CDN,region=eu", "4"}, {cloud, "tags=y", "5"}, {cloud, "region=eu,region=us,service=CDN", "45"},
		{cloud, "cidr,service=CDN", "5"}, {cloud, "negated=true", "6"}, {cloud, "region=eu", "may take this entry out"},
		{cloud, "hooks,hoks", "pick=hoks chooses no address"}, {cloud, "service=DB,region=us", "no address meets all"},
		{table, "src,action=deny", "1"}, {table, "src,dst,action=allow", "34"}, {table, "dst", "marks this entry"},
		{"10.0.0.1\n", "a", "chooses no address"}, {table, "a,", "is not NAME"}, {table, "a=", "is not NAME"},
	} {
		var set *Set
		pick, err := ParsePick(c[1])
		if err == nil {
			set, err = Parse("list", follow.Text{Content: c[0]}, Options{Verb: "deny", Pick: pick})
		}
		got := ""
		for n := byte(1); n < 10 && err == nil; n++ {
			if set.Contains(netip.AddrFrom4([4]byte{10, 0, 0, n})) {
				got += string('0' + n)
			}
		}
		if got != c[2] && (err == nil || startsWithDigit(c[2]) || !strings.Contains(err.Error(), c[2])) {
			t.Errorf("pick=%s: got %q, %v, want %q", c[1], got, err, c[2])
		}
	}
}

// Wherever a writer stalls, the list is refused or holds only addresses that the whole one holds.
func TestNoCutWidensAList(t *testing.T) {
	for _, whole := range []string{
		"192.0.2.0/24\n128.0.0.0/16\n198.51.100.123\n203.0.113.10-203.0.113.199 note\n2001:db8::/128\n2001:db8::1:2\n",
		"deny 192.0.2.0/24;\ndeny 198.51.100.123;\n",
		"ip,mask,name\n192.0.2.0,24,a\n128.0.0.0,16,b\n",
		"192.000.002.000 - 192.000.002.255 , 000 , a\n010.000.000.000 - 010.000.000.255 , 200 , b\n",
		`["192.0.2.0/24", "198.51.100.123"]`,
	} {
		want, err := parse(whole)
		must(t, err)
		for end := range whole {
			cut := whole[:end]
			set, err := Parse("list", follow.Text{Content: cut, MayBeCut: !strings.HasSuffix(cut, "\n")}, Options{})
			if err != nil {
				continue
			}
			for _, r := range set.ipv4.items {
				if !want.containsIPv4(uint32(r>>32)) || !want.containsIPv4(uint32(r)) {
					t.Errorf("%q puts %x in force", cut, r)
				}
			}
			for _, r := range set.ipv6 {
				if !slices.Contains(want.ipv6, r) {
					t.Errorf("%q puts %x in force", cut, r)
				}
			}
		}
	}
	for _, whole := range []string{"192.0.2.0/24", "198.51.100.200", "192.0.2.1 # note", "deny 192.0.2.1;", `["192.0.2.1"]`} {
		if _, err := Parse("list", follow.Text{Content: whole, MayBeCut: true}, Options{}); err != nil {
			t.Errorf("%q can only be whole: %v", whole, err)
		}
	}
}

func FuzzParseList(f *testing.F) {
	for _, text := range formats {
		f.Add(text)
	}
	for text := range faults {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		set, err := parse(text)
		if err != nil {
			if !strings.HasPrefix(err.Error(), "list:") {
				t.Errorf("no place in %v", err)
			}
			return
		}
		// Whatever else the file holds, an entry alone on its line counts.
		for line := range strings.Lines(text) {
			if p, _, err := ParseRange(strings.TrimSpace(line)); err == nil && !p.Addr().Is4In6() && !set.Contains(p.Addr()) {
				t.Errorf("%v was ignored", p)
			}
		}
	})
}
