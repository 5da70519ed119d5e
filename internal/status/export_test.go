package status

import "testing"

func TestKeysStayTextInASpreadsheet(t *testing.T) {
	for key, want := range map[string]string{
		"acme":     "acme",
		"=1+1":     "'=1+1",
		" @SUM(1)": `"' @SUM(1)"`,
		"-2":       "'-2",
		"'quoted":  "''quoted",
		"a;=1":     `"a;=1"`,
		`a,"b"`:    `"a,""b"""`,
	} {
		row := Row{Key: key, Used: 1_500_000_000}
		if got := string(row.AppendCSV(nil)); got != want+",1500000000,,,,\n" {
			t.Errorf("%q is written %q", key, got)
		}
	}
}
