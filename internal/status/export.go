package status

import (
	"strconv"
	"strings"
	"time"
)

// ErrorTrailer is the HTTP trailer that says why an export ended early.
const ErrorTrailer = "Limits-Error"

// Row is one key's use in an export.
type Row struct {
	// Key is an address, a name, or the digest of a secret. A name that is not plain text is in Go's quotes.
	Key  string  `json:"key"`
	Used float64 `json:"used"`
	// Limit includes Granted. It is 0 where it is not known, as for a finished window.
	Limit   int64 `json:"limit,omitempty"`
	Granted int64 `json:"granted,omitempty"`
	// From and To are the window's start and end. Other zones have none.
	From time.Time `json:"from,omitzero"`
	To   time.Time `json:"to,omitzero"`
}

// CSVHeading is the first line of an export in CSV.
const CSVHeading = "key,used,limit,granted,from,to\n"

// AppendCSV appends the row as a line of CSV.
func (r *Row) AppendCSV(line []byte) []byte {
	line = append(appendCell(line, r.Key), ',')
	line = append(strconv.AppendFloat(line, r.Used, 'f', -1, 64), ',')
	for _, n := range [...]int64{r.Limit, r.Granted} {
		if n != 0 {
			line = strconv.AppendInt(line, n, 10)
		}
		line = append(line, ',')
	}
	if r.To.IsZero() {
		return append(line, ",\n"...)
	}
	line = append(r.From.AppendFormat(line, time.RFC3339), ',')
	return append(r.To.AppendFormat(line, time.RFC3339), '\n')
}

// appendCell keeps text from being run as a formula. Unlike encoding/csv it also quotes a semicolon,
// where spreadsheets in many countries would begin a new cell.
func appendCell(line []byte, text string) []byte {
	if strings.IndexAny(strings.TrimSpace(text), "=+-@'＝＋－＠") == 0 {
		text = "'" + text
	}
	if strings.ContainsAny(text, ",;\" ") {
		text = `"` + strings.ReplaceAll(text, `"`, `""`) + `"`
	}
	return append(line, text...)
}
