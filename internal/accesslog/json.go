package accesslog

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

// member is a name and its value in a JSON object.
type member struct {
	name  string
	value gjson.Result
}

// object is the members of a JSON object.
type object []member

// get returns the value of the first of the names that the object has.
func (o object) get(names ...string) gjson.Result {
	for _, name := range names {
		for i := range o {
			if o[i].name == name {
				return o[i].value
			}
		}
	}
	return gjson.Result{}
}

// membersOf reads an object into the memory of an earlier one.
func membersOf(value gjson.Result, reuse object) object {
	members := reuse[:0]
	value.ForEach(func(name, value gjson.Result) bool {
		members = append(members, member{name.Str, value})
		return true
	})
	return members
}

// textOf returns a string's value, or a number as it was written.
func textOf(value gjson.Result) string {
	if value.Type == gjson.Number {
		return value.Raw
	}
	return value.Str
}

// parseObject reads a line's object, which is good until the next call.
func (p *lineReader) parseObject(text string) (object, error) {
	if !gjson.Valid(text) {
		// Only the standard decoder says what is wrong.
		return nil, fmt.Errorf("is not valid JSON: %w", json.Unmarshal([]byte(text), new(struct{})))
	}
	p.members = membersOf(gjson.Parse(text), p.members)
	return p.members, nil
}

// readJSON reads a line of Caddy's or nginx's, or returns the line that this one wraps.
func (p *lineReader) readJSON(line string, e *Entry) (inner string, _ error) {
	members, err := p.parseObject(line)
	switch {
	case err != nil && p.Format != nil:
		return "", errOtherFormat
	case err != nil:
		return "", err
	case members.get("request").IsObject():
		return "", p.readCaddy(members.get("logger").Str, textOf(members.get(timeNames...)), members, e)
	case members.get("MESSAGE").Exists(), members.get("log").Type == gjson.String:
		return p.unwrapJSON(members)
	case members.get("logger").Exists() && !isAccessLogger(members.get("logger").Str),
		members.get("level").Exists() && members.get("msg").Exists() && !members.get("status").Exists():
		return "", errNoRequest
	case p.Format != nil:
		return "", errOtherFormat
	}
	return "", p.readNginxJSON(members, e)
}

var timeNames = []string{"ts", "time", "timestamp", "@timestamp"}

// usualNames are what JSON logs call a variable, when not by its own name.
var usualNames = func() map[string]variable {
	variables := map[string]variable{}
	for name, others := range map[string][]string{
		"time_iso8601":         timeNames,
		"remote_addr":          {"remote_ip", "remote_address", "client_ip", "clientip", "client_addr", "client", "ip"},
		"remote_user":          {"user"},
		"request_method":       {"method", "http_method", "verb"},
		"uri":                  {"path", "url"},
		"args":                 {"query", "request_query"},
		"server_protocol":      {"protocol", "request_proto"},
		"server_name":          {"vhost", "domain"},
		"status":               {"status_code", "http_status", "response_status", "response"},
		"http_referer":         {"referer", "referrer", "http_referrer"},
		"http_user_agent":      {"user_agent", "useragent", "agent"},
		"http_x_forwarded_for": {"x_forwarded_for", "x_forward_for", "forwarded_for", "xff"},
	} {
		for _, other := range others {
			variables[other] = variableNamed(name)
		}
	}
	return variables
}()

// jsonName is what a member's name stands for.
type jsonName struct {
	variable
	// assumed is set if the name is not the variable's own.
	assumed bool
}

func (p *lineReader) lookUpName(name string) jsonName {
	const maxNames = 1000
	found, known := p.names[name]
	if !known {
		plain := strings.ReplaceAll(strings.ToLower(name), "-", "_")
		found.variable, found.assumed = usualNames[plain]
		if !found.assumed {
			found.variable = variableNamed(plain)
		}
		if len(p.names) < maxNames {
			p.names[name] = found
		}
	}
	return found
}

// readNginxJSON reads an object whose members are named after nginx's variables.
func (p *lineReader) readNginxJSON(members object, e *Entry) error {
	r := &p.record
	r.reset()
	p.variables = p.variables[:0]
	// A variable's own name comes first, so that another name never replaces its value.
	for _, assumed := range [...]bool{false, true} {
		for i := range members {
			name := p.lookUpName(members[i].name)
			if name.assumed != assumed {
				continue
			}
			value := textOf(members[i].value)
			repeated := assumed && slices.ContainsFunc(p.variables, func(v variable) bool { return v.field == name.field && v.key == name.key })
			if repeated || name.field == unusedField {
				r.unknown = append(r.unknown, members[i].value.Raw)
				continue
			}
			if r.set(&name.variable, value) {
				p.variables = append(p.variables, name.variable)
			} else if assumed && name.field != timeField {
				r.values[name.field] = "" // the name meant something else
				r.unknown = append(r.unknown, value)
			} else {
				return valueError(fmt.Sprintf("%q", members[i].name), value, checkedFields[name.field])
			}
		}
	}
	if what := lacking(p.variables); what != "" {
		return fmt.Errorf("is JSON with no member named for the %s; give its log_format with --log-format", what)
	}
	return p.fromRecord(e)
}
