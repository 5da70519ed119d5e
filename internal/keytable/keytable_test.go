package keytable

import (
	"strconv"
	"strings"
	"testing"
)

var sameTable = []string{
	"Ab1,2\nab1,gold\n",
	"key,plan\r\nAb1,2\r\n\r\nab1,gold",
	"# plans\n Ab1 , 2 \nab1,gold,,\n,,\nAb1,2\n",
	"\"Ab1\",\"2\"\n\"ab1\", \"gold\"\n",
	"\"a,b\";1\nAb1;2\nab1;gold;\n",
	"Ab1\t2\nab1\t\tgold\n",
	"Ab1   2\nab1\tgold\n",
	"Ab1 \"2\"\nab1   \"gold\"\n",
	"sep=;\nAPI key;monthly_limit\nAb1;2\nab1;gold\n",
	"# caf\xe9\nAb1\u200B,2\n\uFEFFab1,\u00A0gold\n",
}

func TestTablesAsPeopleSaveThem(t *testing.T) {
	for _, text := range sameTable {
		table, err := Parse("plans", text)
		if err != nil {
			t.Fatalf("%q: %v", text, err)
		}
		for key, want := range map[string]string{"Ab1": "2", "ab1": "gold", "AB1": "", "key": "", "API key": "", "": ""} {
			if got, found := table.Find(key); got != want || found != (want != "") {
				t.Errorf("%q gives %q the value %q", text, key, got)
			}
		}
	}
}

func TestKeysBeyondASCII(t *testing.T) {
	table, err := Parse("plans", "user,basic\nMu\u0308ller,Jose\u0301\n東京,2\n")
	if err != nil {
		t.Fatal(err)
	}
	for key, want := range map[string]string{"user": "basic", "Müller": "José", "東京": "2"} {
		if got, _ := table.Find(key); got != want {
			t.Errorf("%q has the value %q, want %q", key, got, want)
		}
	}
}

func TestMistakesNameTheLineAndNoKey(t *testing.T) {
	for text, want := range map[string]string{
		"a,1\nsecret\n":             "plans:2: a row is a key and a value",
		"a,1\nsecret,\n":            "plans:2: a row is a key and a value",
		"a,1\n,secret,2\n":          "plans:2: a row is a key and a value",
		"a,1\nsecret,1,000\n":       "text in 3 of its columns",
		"a,1\nsecret;2\n":           "with ',' between them",
		"secret 1;\n":               "plans:1: a row is a key and a value",
		"a,1\nsecret,2;\n":          "plans:2: a value ends",
		"secret,2 # paid\n":         "plans:1: a value ends",
		"secret,1\n\nsecret,2\n":    "plans:3: an earlier row",
		"\"secret,1\nb,2\n":         "plans:1: a quote",
		"key,limit\na,1\nb,1O0\n":   "plans:3: strconv",
		"secret,n/a\nb,2\n":         "plans:1: strconv",
		"secret,unlimited\nb,2\n":   "plans:1: strconv",
		"Kunde;Anzahl\nb;2\n":       "a heading, put # before it",
		"Plans,\nb,2\n":             "a title or a heading",
		"a,1\nsecr\xe9t,2\n":        "plans:2: the row is not UTF-8",
		"a,1\nsecret\x00,2\n":       "plans:2: the row is not UTF-8",
		"a,1\n\x1b[1msecret,2\n":    "plans:2: the row has a control character",
		"secret,1O0\n":              "plans:1: strconv",
		"secret,gold\nother,gold\n": "plans:1: strconv",
	} {
		table, err := Parse("plans", text)
		if err == nil {
			err = table.Check(func(value string) error { _, err := strconv.Atoi(value); return err })
		}
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "secret") {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, text := range sameTable {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		table, err := Parse("plans", text)
		if err != nil {
			return
		}
		for key := range table.rows {
			if value, _ := table.Find(key); key == "" || value == "" {
				t.Errorf("%q has the value %q", key, value)
			}
		}
	})
}
