package status

// BlockCounts sums up a server's blocks. All but InForce and Held count from the process's start.
type BlockCounts struct {
	InForce int `json:"in_force"`
	// Begun leaves out the blocks that began on other nodes.
	Begun uint64 `json:"begun"`
	// Connections are those of blocked clients that were turned away or ended, and Held those
	// that are being kept waiting.
	Connections uint64 `json:"connections"`
	Held        int    `json:"held"`
	// Requests are those of blocked clients that came through a proxy or on an open connection.
	Requests uint64 `json:"requests"`
}

// Block is an address or range that is shut out of every site.
type Block struct {
	Address     string  `json:"address"`
	SecondsLeft float64 `json:"seconds_left"`
	// Manual is set for an operator's block. Any other has Offences, its number in a row.
	Manual   bool `json:"manual"`
	Offences int  `json:"offences,omitempty"`
	// Rule is the position of the line that began the block. A restart forgets it.
	Rule string `json:"rule,omitempty"`
}

// Cause says in words what began the block.
func (b Block) Cause() string {
	switch {
	case b.Manual:
		return "an operator"
	case b.Rule == "":
		return "a rule, offence " + Number(b.Offences)
	}
	return b.Rule + ", offence " + Number(b.Offences)
}

// Blocks lists blocks, the operators' first and then the latest.
type Blocks struct {
	// Total includes those that are left out.
	Total  int     `json:"total"`
	Blocks []Block `json:"blocks"`
}

// String writes the blocks for a terminal.
func (b Blocks) String() string {
	var p page
	if b.Total == 0 {
		return "Nobody is blocked.\n"
	}
	var rows [][]string
	for _, block := range b.Blocks {
		rows = append(rows, []string{block.Address, Span(block.SecondsLeft), block.Cause()})
	}
	p.table("ADDRESS|BLOCKED FOR|BY", rows)
	if more := b.Total - len(b.Blocks); more > 0 {
		p.linef("and %s more", Number(more))
	}
	return p.String()
}

// BlockOrder is the body of a request to block or unblock.
type BlockOrder struct {
	// Address is an address or a CIDR range.
	Address  string `json:"address"`
	Duration string `json:"duration,omitempty"`
}

// Unblocked is the answer to an order to unblock.
type Unblocked struct {
	Address string `json:"address"`
	// Lifted counts the blocks within the address or range that were in force.
	Lifted int `json:"lifted"`
}

// String writes the answer for a terminal.
func (u Unblocked) String() string {
	switch u.Lifted {
	case 0:
		return u.Address + " was not blocked.\n"
	case 1:
		return "Lifted 1 block of " + u.Address + ".\n"
	}
	return "Lifted " + Number(u.Lifted) + " blocks within " + u.Address + ".\n"
}

func (p *page) blockCounts(c BlockCounts) {
	if c != (BlockCounts{}) {
		p.linef("Blocks: %s in force, %s begun here; %s connections and %s requests turned away",
			Number(c.InForce), Number(c.Begun), Number(c.Connections), Number(c.Requests))
	}
}
