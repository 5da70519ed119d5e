package offline

import (
	"encoding/json"
	"net/http"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy/fastcgi"
)

const standInName = "limits_stand_in"

// standIn takes the place of a handler that is left out.
type standIn struct {
	For           string `json:"for"`
	Authenticates bool   `json:"authenticates"`
	Answers       bool   `json:"answers"`
	Status        string `json:"status"`
	picker
}

func (standIn) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers." + standInName, New: func() caddy.Module { return new(standIn) }}
}

func (s *standIn) ServeHTTP(w http.ResponseWriter, request *http.Request, next caddyhttp.Handler) error {
	r := request.Context().Value(stateKey).(*requestState)
	if s.Answers || (s.Authenticates && r.request.Status == http.StatusUnauthorized) {
		r.result.AnsweredBy, r.result.FixedStatus = s.For, s.Status
		w.WriteHeader(r.request.Status)
		return nil
	}
	if s.Authenticates {
		r.result.PassedAuth = s.For
	}
	return next.ServeHTTP(w, request)
}

// picker is what a stand-in keeps of a handler that picks a file, so that a request meets the
// file's location as it does on the server. The file is looked for, and never read.
type picker struct {
	FileServer json.RawMessage `json:"file_server"`
	SplitPath  []string        `json:"split_path"`

	loaded caddyhttp.MiddlewareHandler
}

// keepPicker copies to a stand-in what says which file its handler picks.
func keepPicker(standIn, handler object) {
	transport, _ := handler["transport"].(object)
	for transport["protocol"] == "limited" {
		transport, _ = transport["transport"].(object)
	}
	if transport["protocol"] == "fastcgi" {
		standIn["split_path"] = transport["split_path"]
	}
	if handler["handler"] == "file_server" {
		kept := object{}
		for _, field := range []string{"fs", "root", "hide", "index_names", "canonical_uris", "browse"} {
			kept[field] = handler[field]
		}
		standIn["file_server"] = kept
	}
}

// Provision implements caddy.Provisioner.
func (p *picker) Provision(ctx caddy.Context) error {
	if p.SplitPath != nil {
		p.loaded = &reverseproxy.Handler{Transport: &fastcgi.Transport{SplitPath: p.SplitPath}}
	}
	if p.FileServer == nil {
		return nil
	}
	loaded, err := ctx.LoadModuleByID("http.handlers.file_server", p.FileServer)
	p.loaded, _ = loaded.(caddyhttp.MiddlewareHandler)
	return err
}

// StandsFor implements caddycompat.StandIn.
func (p *picker) StandsFor() caddyhttp.MiddlewareHandler { return p.loaded }
