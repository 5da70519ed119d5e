package accesslog

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/caddyserver/caddy/v2/modules/logging"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

const (
	caddyFields = `"request":{"remote_ip":"192.0.2.1","proto":"HTTP/1.1","method":"GET","uri":"/","tls":{}},"status":200}`
	caddyLine   = `{"level":"info","ts":1798880400,"logger":"http.log.access.log0","msg":"handled request",` + caddyFields
	consoleLine = "2027/01/02 09:00:00.000\t\x1b[34mINFO\x1b[0m\thttp.log.access\thandled request\t{" + caddyFields
)

func TestEveryFormatOfCaddy(t *testing.T) {
	const custom, took = "Mon 2 Jan 2006 15.04.05", 2 * time.Second
	for _, timeFormat := range []string{
		"unix_seconds_float", "unix_milli_float", "unix_nano", "iso8601", "rfc3339", "rfc3339_nano", "wall", "wall_milli", "wall_nano", "common_log", custom,
	} {
		for _, durationFormat := range []string{"seconds", "millis", "nanos", "string"} {
			config := (&logging.LogEncoderConfig{TimeFormat: timeFormat, DurationFormat: durationFormat}).ZapcoreEncoderConfig()
			for _, encoder := range []zapcore.Encoder{zapcore.NewJSONEncoder(config), zapcore.NewConsoleEncoder(config)} {
				var log strings.Builder
				for i, took := range []time.Duration{took, 3500 * time.Microsecond} {
					line, err := encoder.EncodeEntry(
						zapcore.Entry{Time: time.UnixMicro(moment).Add(took + time.Duration(i)*time.Minute), LoggerName: "http.log.access", Message: "handled request"},
						[]zap.Field{zap.Dict("request", zap.String("remote_ip", "192.0.2.1"), zap.String("uri", "/")), zap.Duration("duration", took)})
					if err != nil {
						t.Fatal(err)
					}
					log.WriteString(line.String())
				}
				options := Options{}
				if timeFormat == custom {
					options.TimeLayout = custom
				}
				entries, summary := readAll(t, options, log.String())
				if len(entries) != 2 || entries[0].At != moment || entries[0].Duration != took.Microseconds() || entries[1].Duration > 3500 {
					t.Errorf("%s%+v, %+v", log.String(), entries, summary)
				}
			}
		}
	}
}

func TestUnitOfWholeDurations(t *testing.T) {
	for _, c := range []struct {
		durations      string
		given, assumed time.Duration
		first          int64
	}{
		{"4000 7000 90000", 0, time.Nanosecond, 4},
		{"90000 0 12 250", 0, time.Millisecond, 90e6},
		{"5 0.1 1e-05", 0, 0, 5e6},
		{"30000 30000", time.Millisecond, 0, 30e6},
	} {
		var log string
		for i, duration := range strings.Fields(c.durations) {
			log += fmt.Sprintf(`{"ts":%d,"duration":%s,%s`+"\n", 1798880400+1000*i, duration, caddyFields)
		}
		if entries, summary := readAll(t, Options{DurationUnit: c.given}, log); entries[0].Duration != c.first || summary.AssumedUnit != c.assumed {
			t.Errorf("%s: the first took %d microseconds, %+v", c.durations, entries[0].Duration, summary)
		}
	}
}

func TestFieldsOfCaddy(t *testing.T) {
	for request, want := range map[string]Entry{
		`"remote_ip":"10.0.0.1","client_ip":"192.0.2.1"`:                            {Peer: "10.0.0.1", Client: "192.0.2.1"},
		`"remote_ip":"192.0.2.1","client_ip":"192.0.2.1"`:                           {Peer: "192.0.2.1"},
		`"remote_addr":"[2001:db8::1]:5000"`:                                        {Peer: "2001:db8::1"},
		`"remote_ip":"@","client_ip":""`:                                            {Peer: UnixPeer},
		`"client_ip":"192.0.2.1","headers":{"Cookie":["REDACTED"],"X-A":["1","2"]}`: {Peer: "192.0.2.1", Headers: []Header{{"X-A", "1"}, {"X-A", "2"}}},
	} {
		want.At, want.Target, want.User, want.Plain = moment, "/", "ann", true
		expectEntry(t, Options{}, `{"ts":1798880400,"user_id":"ann","request":{"uri":"/",`+request+`}}`, want)
	}
}

func TestCausesOfUnreadableCaddyLines(t *testing.T) {
	expectCauses(t, Options{}, map[string]string{
		`{` + caddyFields:                                      "has no time",
		`{"ts":"noon",` + caddyFields:                          "--time-format",
		`{"ts":1798880400,"duration":"long",` + caddyFields:    `"duration" is "long"`,
		`{"ts":1798880400,"duration":-1,` + caddyFields:        `"duration" is "-1"`,
		`{"ts":1798880400,"request":{"uri":"/"}}`:              `has no "client_ip"`,
		`{"ts":1798880400,"request":{"client_ip":"::1"}}`:      `has no "uri"`,
		strings.Replace(caddyLine, "192.0.2.1", "37fcff24", 1): `the client is "37fcff24"`,
		strings.Replace(consoleLine, "2027/01/02", "Sat", 1):   `the time is "Sat 09:00:00.000"`,
		"Jan 02 09:00:00 web caddy[8]: " + consoleLine[:100]:   "is not valid JSON",
		`{"MESSAGE":null}`:                                     "--all",
		"2027-01-02T09:00:00Z stdout P 192.0.2.1":              "whose end is missing",
	})
}

func quoted(value any) string {
	text, _ := json.Marshal(value) // strings and numbers cannot fail
	return string(text)
}

func prefixed(prefix string) func(string) string {
	return func(line string) string { return prefix + line }
}

var wrappers = []func(line string) string{
	prefixed(""),
	prefixed("2027-01-02T09:00:07.100000000Z "),
	prefixed("web-1  | "),
	prefixed("\x1b[36mweb_1  |\x1b[0m 2027-01-02T09:00:07.1Z "),
	prefixed("[pod/web-5d/caddy] "),
	prefixed("2027-01-02T09:00:07.1Z stdout F "),
	prefixed("Jan  2 09:00:07 web1 caddy[812]: "),
	prefixed("2027-01-02T09:00:07+0000 web1 nginx: "),
	prefixed("Sat 2027-01-02 09:00:07 UTC web1 caddy.service[812]: "),
	func(line string) string { return `{"log":` + quoted(line+"\n") + `,"stream":"stdout"}` },
	func(line string) string { return `{"_PID":"8","MESSAGE":` + quoted(line) + `}` },
	func(line string) string { return `{"MESSAGE":` + quoted([]rune(line)) + `}` },
	func(line string) string {
		return "2027-01-02T09:00:07Z stderr P " + line[:10] + "\n2027-01-02T09:00:07Z stderr F " + line[10:]
	},
}

func TestWrappedLines(t *testing.T) {
	for _, wrap := range wrappers {
		for _, line := range []string{
			commonLine, caddyLine, consoleLine,
			strings.ReplaceAll(consoleLine, "\t", "        "), strings.NewReplacer("\t", "#011", "\x1b", "#033").Replace(consoleLine),
		} {
			expectEntry(t, Options{}, wrap(line), plainEntry("192.0.2.1"))
		}
		for _, line := range []string{
			`{"level":"info","ts":1798880400,"msg":"serving initial configuration"}`,
			strings.Replace(caddyLine, "log.access", "log.error", 1),
			strings.Replace(consoleLine, "log.access", "log.error", 1),
			"2027/01/02 09:00:00 [error] 7#7: *1 limiting requests, excess: 1.000",
			strings.Replace(commonLine, "GET / HTTP/1.1", `\x16\x03`, 1),
		} {
			if entries, summary := readAll(t, Options{}, wrap(line)); len(entries) > 0 || summary != (Summary{NoRequest: 1}) {
				t.Errorf("%s: %d entries, %+v", wrap(line), len(entries), summary)
			}
		}
	}
}

func TestLineThatDockerSplit(t *testing.T) {
	agent := strings.Repeat("x", 20_000)
	line := commonLine + ` "-" "` + agent + "\"\n"
	record := func(piece string) string { return `{"log":` + quoted(piece) + `,"stream":"stdout"}` + "\n" }
	expectEntry(t, Options{}, record(line[:16<<10])+record(line[16<<10:]), plainEntry("192.0.2.1", "User-Agent", agent))
}
