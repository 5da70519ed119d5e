package geoip2

import (
	"math/big"
	"net/netip"
	"os"
	"testing"

	"github.com/maxmind/mmdbwriter/mmdbtype"
	"github.com/oschwald/maxminddb-golang/v2"

	"github.com/caddylimits/caddy-limits/internal/geoip2/geoip2test"
)

// The spelling of each type of value is held against nginx in the integration tests.

var (
	isoCode = Path{"country", "iso_code"}
	client  = netip.MustParseAddr("192.0.2.1")
)

func french(t testing.TB) string {
	record := geoip2test.Country("FR")
	record["wide"] = (*mmdbtype.Uint128)(big.NewInt(255))
	return geoip2test.Database(t, 4, map[string]mmdbtype.Map{"192.0.2.0/24": record})
}

func open(t testing.TB, paths ...Path) *Database {
	name := t.TempDir() + "/test.mmdb"
	if err := os.WriteFile(name, []byte(french(t)), 0o600); err != nil {
		t.Fatal(err)
	}
	database, err := Open(name, paths)
	if err != nil {
		t.Fatal(err)
	}
	return database
}

func TestLookups(t *testing.T) {
	database := open(t, isoCode, Path{"country", "isocode"})
	if absent := database.Absent(); len(absent) != 1 || absent[0].String() != "country isocode" {
		t.Errorf("absent: %q", absent)
	}
	if got, _, err := database.Append(nil, client, Path{"wide"}); string(got) != "0x000000000000000000000000000000ff" {
		t.Errorf("a 128-bit number: %q, %v", got, err)
	}
	for address, want := range map[netip.Addr]string{client: "FR", netip.MustParseAddr("10.0.0.1"): "", netip.IPv6Loopback(): "", {}: ""} {
		if got, found, err := database.Append(nil, address, isoCode); string(got) != want || found != (want != "") || err != nil {
			t.Errorf("%v: %q, %v, %v", address, got, found, err)
		}
	}
}

func BenchmarkCountry(b *testing.B) {
	database, value := open(b, isoCode), make([]byte, 0, 16)
	b.ReportAllocs()
	for b.Loop() {
		if got, _, _ := database.Append(value, client, isoCode); string(got) != "FR" {
			b.Fatalf("got %q", got)
		}
	}
}

func FuzzDamagedDatabase(f *testing.F) {
	f.Add([]byte(french(f)))
	f.Fuzz(func(t *testing.T, data []byte) {
		reader, err := maxminddb.OpenBytes(data)
		if err != nil {
			return
		}
		if _, found, err := appendValue(nil, reader.Lookup(client), isoCode); found && err != nil {
			t.Errorf("a value was found despite %v", err)
		}
	})
}
