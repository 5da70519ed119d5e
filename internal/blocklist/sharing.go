package blocklist

import "github.com/caddylimits/caddy-limits/internal/clock"

// Unsent returns up to most of the changes that a store has not been told.
func (l *List) Unsent(most int) (changes []Block) {
	l.mu.RLock()
	defer l.mu.RUnlock()
	for network := range l.unsent {
		if len(changes) == most {
			break
		}
		changes = append(changes, l.blocks[network])
	}
	return changes
}

// Sent notes that the store has the changes. A network that has changed again stays unsent.
func (l *List) Sent(changes []Block) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, b := range changes {
		if l.blocks[b.Network] == b {
			delete(l.unsent, b.Network)
		}
	}
}

// Resend marks all that still matters as unsent, for a store that is new or has lost its data.
func (l *List) Resend(now clock.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for network, b := range l.blocks {
		if b.Forget > now {
			l.unsent[network] = struct{}{}
		}
	}
}

// Adopt takes a network's state from the store, unless this node has a change that the store has yet to judge.
func (l *List) Adopt(now clock.Time, b Block) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if _, unsent := l.unsent[b.Network]; !unsent {
		l.put(now, b)
	}
}
