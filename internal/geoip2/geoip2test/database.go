// Package geoip2test makes MaxMind DB files for tests.
package geoip2test

import (
	"net"
	"strings"
	"testing"

	"github.com/maxmind/mmdbwriter"
	"github.com/maxmind/mmdbwriter/mmdbtype"
)

// Country returns a record with a country's code where MaxMind's databases have it.
func Country(code string) mmdbtype.Map {
	return mmdbtype.Map{"country": mmdbtype.Map{"iso_code": mmdbtype.String(code)}}
}

// Database returns the content of a file with a record for each CIDR range. ipVersion is 4 or 6.
func Database(t testing.TB, ipVersion int, records map[string]mmdbtype.Map) string {
	t.Helper()
	check := func(err error) {
		if err != nil {
			t.Fatal(err)
		}
	}
	tree, err := mmdbwriter.New(mmdbwriter.Options{DatabaseType: "Test", IPVersion: ipVersion, IncludeReservedNetworks: true, BuildEpoch: 1_700_000_000})
	check(err)
	for cidr, record := range records {
		_, network, err := net.ParseCIDR(cidr)
		check(err)
		check(tree.Insert(network, record))
	}
	var content strings.Builder
	_, err = tree.WriteTo(&content)
	check(err)
	return content.String()
}
