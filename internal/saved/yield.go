package saved

import "maps"

// Yield saves, and unlocks the file for a successor, while this process finishes its last requests.
// What they change is saved at Close, unless a successor has taken the file by then.
func (h *Hold) Yield() error {
	k := h.keeper
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.yielded != nil {
		return nil
	}
	if err := k.save(); err != nil { // the file is kept, so that saving can be tried again
		return explain(k.path, err)
	}
	if k.file != nil {
		k.yielded = k.file.index
		k.file.close()
		k.file = nil
	}
	return nil
}

// reclaim takes the file back after Yield, and reports whether it was free and as it was left.
func (k *Keeper) reclaim() bool {
	f, err := openFile(k.path, 0)
	if err != nil {
		return false
	}
	if !maps.Equal(f.index, k.yielded) {
		f.close()
		return false
	}
	k.file, k.yielded = f, nil
	return true
}
