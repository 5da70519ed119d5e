package observe

import (
	"go.uber.org/zap"

	"github.com/caddylimits/caddy-limits/internal/blocklist"
	"github.com/caddylimits/caddy-limits/internal/engine"
)

const eventBlocked = "limit_blocked"

// BlockBegan implements engine.Observer.
func (o *Observer) BlockBegan(s *engine.RequestState, b blocklist.Block) {
	if entry := o.blocks.Line(zap.WarnLevel, "blocking client", b.Changed); entry != nil {
		entry.Write(RequestFields(s, zap.String("address", blocklist.Spell(b.Network)), zap.Duration("block", b.Until.Sub(b.Changed).Std()),
			zap.Uint8("offences", b.Offences), zap.String("rule", b.Rule))...)
	}
	o.AnnounceBlock(b)
}

// AnnounceBlock emits the event of a block that has just begun on this node.
func (o *Observer) AnnounceBlock(b blocklist.Block) {
	o.events.announceKey(keyEvent{name: eventBlocked, block: &b})
}

func blockData(b *blocklist.Block) map[string]any {
	data := map[string]any{"address": blocklist.Spell(b.Network), "seconds": b.Until.Sub(b.Changed).Seconds(), "manual": b.Manual()}
	if !b.Manual() {
		data["offences"], data["rule"] = int(b.Offences), b.Rule
	}
	return data
}

// RefusedForBlock implements engine.Observer. It logs nothing, since a flood would fill the log.
func (o *Observer) RefusedForBlock(blocklist.Block) { o.records.BlockedRequests.Add(1) }
