// Package suggest finds the word that someone meant to type.
package suggest

import "fmt"

// Closest returns the known word that is at most two typing mistakes away from word, or "".
func Closest(word string, known []string) string {
	best, least := "", min(2, len(word)/3)+1
	for _, candidate := range known {
		if gap := len(word) - len(candidate); gap >= least || -gap >= least {
			continue
		}
		if d := distance(word, candidate); d < least || (d == least && best != "" && candidate < best) {
			best, least = candidate, d
		}
	}
	return best
}

// Hint returns `; did you mean "x"?`, or "" if no known word is close.
func Hint(word string, known []string) string {
	if closest := Closest(word, known); closest != "" {
		return fmt.Sprintf("; did you mean %q?", closest)
	}
	return ""
}

// distance counts the insertions, deletions, substitutions and swaps that turn a into b.
func distance(a, b string) int {
	rows := make([][]int, len(a)+1)
	for i := range rows {
		rows[i] = make([]int, len(b)+1)
		for j := range rows[i] {
			if i == 0 || j == 0 {
				rows[i][j] = i + j
				continue
			}
			substitute := rows[i-1][j-1]
			if a[i-1] != b[j-1] {
				substitute++
			}
			rows[i][j] = min(substitute, rows[i-1][j]+1, rows[i][j-1]+1)
			if i > 1 && j > 1 && a[i-1] == b[j-2] && a[i-2] == b[j-1] {
				rows[i][j] = min(rows[i][j], rows[i-2][j-2]+1)
			}
		}
	}
	return rows[len(a)][len(b)]
}
