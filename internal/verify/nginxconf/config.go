// Package nginxconf holds an nginx configuration as a tree, and answers the questions that verify
// asks of it: what a block inherits, where a server listens, and which variables a line reads.
//
// It reads files with migrate's package source, but does not use migrate's model. A mistake in that
// model would otherwise shape both the Caddyfile and the requests that check it.
package nginxconf

import (
	"iter"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// Node is a statement in the tree. Only http, server, location, if and limit_except have children.
type Node struct {
	nginx.Statement
	// ID is the node's index in Config.Nodes.
	ID       int
	Parent   *Node
	Children []*Node
}

// Config is the http block of a configuration, with its includes followed.
type Config struct {
	HTTP  *Node
	Nodes []*Node
	// Outside holds the statements beside the http block.
	Outside []nginx.Statement
	// Tables holds each map and geo by the name of its variable, in lower case.
	Tables map[string]*Node
	// Echoed names the tables of a configuration that has no server. One is added, which answers
	// the path /NAME with the variable's value.
	Echoed []string
	// Resolve returns where a file that the configuration names is on this machine.
	Resolve func(name string) string

	zones map[string]*Node
	sets  map[string][]*Node
}

// New builds the tree of a whole nginx.conf, a site file, or the inside of a server.
func New(statements []nginx.Statement) *Config {
	c := &Config{Tables: map[string]*Node{}, zones: map[string]*Node{}, sets: map[string][]*Node{}}
	http := nginx.Statement{Name: "http", Block: statements}
	if i := slices.IndexFunc(statements, named("http")); i >= 0 {
		http, c.Outside = statements[i], slices.Delete(slices.Clone(statements), i, i+1)
	} else if slices.ContainsFunc(statements, named("location")) && !slices.ContainsFunc(statements, named("server")) {
		http.Block = wrapInServer(statements)
	}
	c.HTTP = c.add(http, nil)
	if len(c.Servers()) == 0 && len(c.Tables) > 0 {
		c.addEchoServer()
	}
	return c
}

func named(names ...string) func(nginx.Statement) bool {
	return func(s nginx.Statement) bool { return slices.Contains(names, s.Name) }
}

func wrapInServer(statements []nginx.Statement) (http []nginx.Statement) {
	server := nginx.Statement{At: statements[0].At, Name: "server"}
	for _, s := range statements {
		if named("map", "geo", "split_clients", "upstream", "limit_req_zone", "limit_conn_zone", "log_format")(s) {
			http = append(http, s)
		} else {
			server.Block = append(server.Block, s)
		}
	}
	return append(http, server)
}

func (c *Config) addEchoServer() {
	server := nginx.Statement{Name: "server", Block: []nginx.Statement{{Name: "default_type", Args: []string{"text/plain; charset=utf-8"}}}}
	for _, table := range c.HTTP.Own("map", "geo") {
		name := table.Variable()
		if c.Tables[name] != table {
			continue
		}
		answer := nginx.Statement{At: table.At, Name: "return", Args: []string{"200", "is ${" + name + "}"}}
		server.At = table.At
		server.Block = append(server.Block, nginx.Statement{At: table.At, Name: "location", Args: []string{"=", "/" + name}, Block: []nginx.Statement{answer}})
		c.Echoed = append(c.Echoed, name)
	}
	c.add(server, c.HTTP)
}

func (c *Config) add(s nginx.Statement, parent *Node) *Node {
	n := &Node{Statement: s, ID: len(c.Nodes), Parent: parent}
	c.Nodes = append(c.Nodes, n)
	if parent != nil {
		parent.Children = append(parent.Children, n)
	}
	switch s.Name {
	case "map", "geo":
		c.Tables[n.Variable()] = n
	case "set":
		c.sets[variableName(n.Arg(0))] = append(c.sets[variableName(n.Arg(0))], n)
	case "limit_req_zone", "limit_conn_zone":
		name, _, _ := strings.Cut(n.Param("zone"), ":")
		c.zones[name] = n
	}
	if n.IsContext() {
		for _, child := range s.Block {
			c.add(child, n)
		}
	}
	return n
}

// Servers returns the server blocks.
func (c *Config) Servers() []*Node { return c.HTTP.Own("server") }

// Zone returns the declaration that a limit_req or limit_conn line uses, or nil.
func (c *Config) Zone(limit *Node) *Node {
	if limit.Name == "limit_conn" {
		return c.zones[limit.Arg(0)]
	}
	return c.zones[limit.Param("zone")]
}

// IsContext reports whether the node is a block of directives that requests can enter.
func (n *Node) IsContext() bool {
	return n.Block != nil && named("http", "server", "location", "if", "limit_except")(n.Statement)
}

// Arg returns an argument, or "" if there are too few. A negative index counts from the end.
func (n *Node) Arg(i int) string {
	if i < 0 {
		i += len(n.Args)
	}
	if i < 0 || i >= len(n.Args) {
		return ""
	}
	return n.Args[i]
}

// Param returns the value of a name=value argument.
func (n *Node) Param(name string) string {
	for _, arg := range n.Args {
		if value, ok := strings.CutPrefix(arg, name+"="); ok {
			return value
		}
	}
	return ""
}

// Own returns the block's own statements of the given names.
func (n *Node) Own(names ...string) (list []*Node) {
	for _, child := range n.Children {
		if slices.Contains(names, child.Name) {
			list = append(list, child)
		}
	}
	return list
}

// Inherited returns the statements of the given names from the nearest block that has any.
func (n *Node) Inherited(names ...string) []*Node {
	for ; n != nil; n = n.Parent {
		if own := n.Own(names...); own != nil {
			return own
		}
	}
	return nil
}

// Value returns the first argument of the directive that is in force.
func (n *Node) Value(name, otherwise string) string {
	if lines := n.Inherited(name); lines != nil {
		return lines[0].Arg(0)
	}
	return otherwise
}

// Enclosing returns the nearest node of the given names, starting with n itself, or nil.
func (n *Node) Enclosing(names ...string) *Node {
	for n != nil && !slices.Contains(names, n.Name) {
		n = n.Parent
	}
	return n
}

// All yields the statements of the given names at any depth, in written order.
func (n *Node) All(names ...string) iter.Seq[*Node] {
	return func(yield func(*Node) bool) { n.walk(names, yield) }
}

func (n *Node) walk(names []string, yield func(*Node) bool) bool {
	for _, child := range n.Children {
		if slices.Contains(names, child.Name) && !yield(child) || !child.walk(names, yield) {
			return false
		}
	}
	return true
}

// Pattern returns a location's modifier and pattern, which nginx lets touch.
func (n *Node) Pattern() (modifier, pattern string) {
	if len(n.Args) == 2 {
		return n.Args[0], n.Args[1]
	}
	for _, modifier := range []string{"=", "~*", "~", "@"} {
		if pattern, ok := strings.CutPrefix(n.Arg(0), modifier); ok {
			return modifier, pattern
		}
	}
	return "", n.Arg(0)
}

// Condition returns the words of an if, without its parentheses.
func (n *Node) Condition() []string {
	words := slices.Clone(n.Args)
	if len(words) == 0 {
		return nil
	}
	if words[0] = strings.TrimPrefix(words[0], "("); words[0] == "" && len(words) > 1 {
		words = words[1:]
	}
	last := len(words) - 1
	if words[last] = strings.TrimSuffix(words[last], ")"); words[last] == "" {
		words = words[:last]
	}
	return words
}
