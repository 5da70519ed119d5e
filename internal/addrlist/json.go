package addrlist

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/tidwall/gjson"
)

// jsonReader finds the entries in JSON of any shape. It walks the text and builds no tree.
type jsonReader struct {
	*listReader
	fields []field
	// stray describes an address outside of any array, and listed is set once one is found inside an array.
	stray  string
	listed bool
}

// jsonPlace is where a value stands.
type jsonPlace struct {
	entryContext
	depth   int
	inArray bool
}

// readJSON reads one JSON value, or several one after another.
func (r *listReader) readJSON(text string) error {
	r.entryNames = []string{"cidr", "ip"}
	j := &jsonReader{listReader: r}
	for offset, count := 0, 0; ; count++ {
		rest := strings.TrimLeft(text[offset:], ", \t\n\uFEFF")
		if rest == "" {
			break
		}
		offset = len(text) - len(rest)
		r.jsonRead = text[:offset]
		var value gjson.Result
		gjson.ForEachLine(rest, func(first gjson.Result) bool { value = first; return false })
		if value.Type != gjson.JSON && value.Type != gjson.String || !strings.HasPrefix(rest, value.Raw) {
			return fmt.Errorf("invalid JSON: %s follows the list", quote(rest))
		}
		value.Index = offset
		if err := j.validate(text, value); err != nil {
			return err
		}
		offset += len(value.Raw)
		several := count > 0 || strings.TrimSpace(text[offset:]) != ""
		if _, err := j.item(text, value, jsonPlace{inArray: several}); err != nil {
			return err
		}
	}
	switch {
	case j.listed && j.stray != "":
		return fmt.Errorf("%s stands apart from the arrays of addresses; choose what is meant with pick=NAME", j.stray)
	case r.set.entries == 0 && len(r.Pick.terms) == 0 && strings.Trim(text, "[] \t\n") != "":
		return fmt.Errorf("the JSON holds no address: %s", quote(strings.TrimSpace(text)))
	}
	return nil
}

func (j *jsonReader) validate(text string, value gjson.Result) error {
	data := []byte(value.Raw)
	if json.Valid(data) {
		return nil
	}
	err := json.Unmarshal(data, new(struct{}))
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		j.jsonRead = text[:value.Index+max(int(syntax.Offset)-1, 0)]
	}
	return fmt.Errorf("invalid JSON: %w", err)
}

// item reads any value. It returns how many records with an entry it has outside of arrays.
func (j *jsonReader) item(text string, value gjson.Result, place jsonPlace) (records int, err error) {
	j.jsonRead = text[:value.Index]
	place.depth++
	if place.depth > maxDepth {
		return 0, fmt.Errorf("the JSON is nested more than %d deep", maxDepth)
	}
	switch {
	case value.IsObject():
		return j.object(text, value, place)
	case value.IsArray():
		return 0, j.array(text, value, place)
	}
	return 0, j.addString(value.String(), place.entryContext)
}

func (j *jsonReader) addString(entry string, s entryContext) error {
	j.listed = true
	if err := j.accept(s); err != nil {
		return err
	}
	return j.addEntry(strings.TrimSpace(entry))
}

// array reads an array's items. If one of its plain values is an address, all must be.
func (j *jsonReader) array(text string, array gjson.Result, place jsonPlace) (err error) {
	hasAddresses := false
	if j.Pick.keeps(place.met) {
		array.ForEach(func(_, item gjson.Result) bool {
			entry := strings.TrimSpace(item.Str)
			hasAddresses = entry != "" && (isEntry(entry) || brokenAddress.MatchString(entry))
			return !hasAddresses
		})
	}
	if len(j.outer) > 0 && j.meaningOfName(j.outer[len(j.outer)-1])&versionNumber != 0 {
		hasAddresses = false
	}
	place.inArray = true
	array.ForEach(func(_, item gjson.Result) bool {
		switch {
		case item.IsArray() && isPair(item) && j.Pick.keeps(place.met):
			j.jsonRead = text[:item.Index]
			err = fmt.Errorf("%s could be two addresses or a range; write it as one string, FIRST-LAST", quote(item.Raw))
		case item.Type == gjson.JSON || hasAddresses && item.String() != "":
			_, err = j.item(text, item, place)
		}
		return err == nil
	})
	return err
}

func isPair(array gjson.Result) bool {
	const longest = 200
	if len(array.Raw) > longest {
		return false
	}
	items := array.Array()
	return len(items) == 2 && isAddr(items[0].Str) && isAddr(items[1].Str)
}

// object reads an object's own entry, then those inside its members.
func (j *jsonReader) object(text string, object gjson.Result, place jsonPlace) (records int, err error) {
	hasMore, err := j.readMembers(object, &place)
	if err != nil {
		return 0, err
	}
	_, added, err := j.addRecord(j.fields, place.entryContext)
	if added {
		records, j.listed = 1, j.listed || place.inArray
		if !place.inArray && j.Pick.names == 0 {
			j.stray = "the address on line " + fmt.Sprint(j.lineNumber())
		}
	}
	if err != nil || !hasMore {
		return records, err
	}
	before := j.set.entries
	object.ForEach(func(key, value gjson.Result) bool {
		var inner int
		inner, err = j.member(text, key, value, place)
		records += inner
		return err == nil
	})
	if err == nil && j.Pick.names == 0 && (added && j.set.entries > before || place.inArray && records > 1) {
		j.jsonRead = text[:object.Index]
		err = errors.New("the object has addresses in more than one place; choose what is meant with pick=NAME")
	}
	return records, err
}

// readMembers puts an object's plain members in j.fields, and adds what they say to place.
// It reports whether there are other members.
func (j *jsonReader) readMembers(object gjson.Result, place *jsonPlace) (hasMore bool, err error) {
	j.fields = j.fields[:0]
	object.ForEach(func(key, value gjson.Result) bool {
		switch {
		case key.Str == "error" && place.depth == 1 && (value.Str != "" || value.Type == gjson.True || value.IsObject()):
			err = fmt.Errorf("the JSON reports an error: %s", quote(value.String()))
		case isEntry(key.Str) || value.IsObject():
			hasMore = true
		case value.IsArray():
			hasMore = true
			value.ForEach(func(_, item gjson.Result) bool {
				place.met |= j.Pick.byValue(key.Str, item.Str)
				return len(j.Pick.groups) > 0
			})
		case len(j.fields) == maxFields:
			err = fmt.Errorf("an object has more than %d members", maxFields)
		default:
			f := j.field(key.Str, value.String())
			j.fields, place.entryContext = append(j.fields, f), j.with(place.entryContext, f)
		}
		return err == nil
	})
	return hasMore, err
}

// member reads what readMembers left: an array, an object, or a member whose name is an address.
func (j *jsonReader) member(text string, key, value gjson.Result, place jsonPlace) (records int, err error) {
	if isEntry(key.Str) {
		j.jsonRead = text[:key.Index]
		return 0, j.addressAsName(key.Str, value, place)
	}
	if value.Type != gjson.JSON {
		return 0, nil
	}
	if met := j.Pick.byName(j.outer, key.Str); met != 0 {
		place.met |= met
	} else if verdict := j.meaningOfName(key.Str) & verdicts; verdict != 0 && place.mark.verdict&excepted == 0 {
		place.mark = mark{verdict: verdict, name: key.Str}
	}
	j.outer = append(j.outer, key.Str)
	records, err = j.item(text, value, place)
	j.outer = j.outer[:len(j.outer)-1]
	return records, err
}

// addressAsName reads a member such as "192.0.2.1": {...}, whose value describes the address.
func (j *jsonReader) addressAsName(address string, value gjson.Result, place jsonPlace) error {
	switch {
	case value.IsObject():
		place.depth++
		if _, err := j.readMembers(value, &place); err != nil {
			return err
		}
	case value.Type == gjson.False || value.Raw == "0":
		place.mark = mark{excepted, address, value.Raw}
	default:
		place.entryContext = j.with(place.entryContext, field{value: value.Str})
	}
	if !j.Pick.keeps(place.met) {
		return nil
	}
	return j.addString(address, place.entryContext)
}
