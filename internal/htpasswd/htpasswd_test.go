package htpasswd

import "testing"

// The hashes come from glibc's crypt and from OpenSSL.
var passwords = map[string]string{
	"abNANd1rDfiNc":                    "secret",
	"Z9QrkD/2Zwzhk":                    "secret",
	"$1$pepper$vsWMGvS39GiAw.p3o3YUW0": "secret",
	"$5$pepper$2pAgbGpQiykh.M/nsGW0.I7Vms31DG4rMmvJxdszg10":                                                        "secret",
	"$6$rounds=1000$pepper$7d/n2bRoxc37sOvXsI/A8MB/pPOPeLMpifDTvAnNFAeVuhf3wxpcaUYV8TPIMRu/zirx.yFUK0iqxB.m7D/Q70": "secret",
	"$2b$04$abcdefghijklmnopqrstuu2r9OfJnfCsdneAXAGHnS4UpFFP8WIrW":                                                 "secret",
	"./Yyii8k0DDHs":                              "grüße, Welt",
	"zzXjar5EX/ECI":                              "x",
	"$apr1$pepper$zfWWBLilXnzFotEbSQE5H.":        "secret",
	"{SHA}5en6G6MezRroT3XKqkdPOmY/BfQ=":          "secret",
	"{SSHA}D4kSuvPIF4rZzl+dW9Km/1788fBwZXBwZXI=": "secret",
	"{PLAIN}secret":                              "secret",
}

func TestEachKindOfHash(t *testing.T) {
	for hash, password := range passwords {
		file := "# staff\r\nbob:{PLAIN}other\r\nann:" + hash + ":a comment\r\nann:{PLAIN}second"
		if !Accepts(file, "ann", password) || IsUnsupported(hash) {
			t.Errorf("%s does not take its password", hash)
		}
		for _, wrong := range []string{"", "y" + password, hash, "other", "second"} {
			if Accepts(file, "ann", wrong) {
				t.Errorf("%s takes %q", hash, wrong)
			}
		}
	}
}

func TestABrokenHashTakesNoPassword(t *testing.T) {
	for _, hash := range []string{"", "secret", "!", "*", "$1$", "$apr1$", "$apr1$$", "$6$", "$6$rounds=x$a$b", "$2y$", "{SHA}", "{SSHA}", "$y$j9T$salt$hash"} {
		for _, password := range []string{"", "secret", hash} {
			if Accepts("ann:"+hash, "ann", password) {
				t.Errorf("%q takes %q", hash, password)
			}
		}
	}
	if !IsUnsupported("$y$j9T$salt$hash") {
		t.Error("yescrypt passes for a hash that can be read")
	}
}

func FuzzAccepts(f *testing.F) {
	for hash := range passwords {
		f.Add("ann:" + hash)
	}
	f.Fuzz(func(t *testing.T, file string) {
		if Accepts(file, "#", "") {
			t.Errorf("%q has a comment for an account", file)
		}
		for _, hash := range Accounts(file) {
			if len(hash) < 2 || hash[:2] != "$2" && hash[:2] != "$5" && hash[:2] != "$6" { // these can ask for hours of work
				matches(hash, "secret")
			}
		}
	})
}
