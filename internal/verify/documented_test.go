package verify

import (
	"os"
	"strings"
	"testing"
)

func TestTheManualListsTheDocumentedDifferences(t *testing.T) {
	page, err := os.ReadFile("../../docs/verify.md")
	if err != nil {
		t.Fatal(err)
	}
	var want strings.Builder
	for _, known := range documented {
		want.WriteString("\n- " + known.text)
	}
	if !strings.HasSuffix(strings.TrimSpace(string(page)), "\n"+want.String()) {
		t.Errorf("docs/verify.md must end with:%s", &want)
	}
}
