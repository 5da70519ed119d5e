package nginxroute

import (
	"bytes"
	"crypto/rsa"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddytls"
)

func init() { caddy.RegisterModule(new(ClientVerifier)) }

// ClientVerifier refuses the client certificates that Caddy's client_auth takes and nginx does not.
// Go ends a chain at any trusted certificate and at any depth. nginx follows it to a self-signed
// one, counts the steps, and has OpenSSL's stricter rules on what a certificate is for.
type ClientVerifier struct {
	// The most intermediate authorities that a chain may have, as nginx's ssl_verify_depth.
	Depth int `json:"depth"`
	// PEM files of the trusted authorities.
	Files []string `json:"files,omitempty"`

	roots   *x509.CertPool
	trusted []*x509.Certificate
}

// CaddyModule returns the Caddy module information.
func (*ClientVerifier) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "tls.client_auth.verifier.nginx", New: func() caddy.Module { return new(ClientVerifier) }}
}

// Provision reads the files.
func (v *ClientVerifier) Provision(caddy.Context) error {
	v.roots = x509.NewCertPool()
	for _, file := range v.Files {
		text, err := os.ReadFile(file)
		if err != nil {
			return err
		}
		for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
			if block.Type != "CERTIFICATE" {
				continue
			}
			c, err := x509.ParseCertificate(block.Bytes)
			if err != nil {
				return fmt.Errorf("%s: %w", file, err)
			}
			v.trusted = append(v.trusted, c)
			if bytes.Equal(c.RawIssuer, c.RawSubject) && namesKeyOf(c, c) {
				v.roots.AddCert(c)
			}
		}
	}
	if len(v.trusted) == 0 {
		return fmt.Errorf("there is no PEM certificate in %q", v.Files)
	}
	return nil
}

// VerifyClientCertificate builds the chains again, since Caddy's stop short of the root if the
// files hold an intermediate authority.
func (v *ClientVerifier) VerifyClientCertificate(sent [][]byte, _ [][]*x509.Certificate) error {
	certificates, err := x509.ParseCertificates(slices.Concat(sent...))
	if err != nil || len(certificates) == 0 {
		return errors.Join(errors.New("the client has no readable certificate"), err)
	}
	others := x509.NewCertPool()
	for _, c := range slices.Concat(certificates[1:], v.trusted) {
		others.AddCert(c)
	}
	chains, err := certificates[0].Verify(x509.VerifyOptions{Roots: v.roots, Intermediates: others, KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}})
	for _, chain := range chains {
		if err = v.checkChain(chain); err == nil {
			break
		}
	}
	return err
}

// checkChain takes a chain that Go has verified, with the client's certificate first.
func (v *ClientVerifier) checkChain(chain []*x509.Certificate) error {
	if between := len(chain) - 2; between > v.Depth {
		return fmt.Errorf("the client's chain has %d intermediate authorities, and the depth is %d", between, v.Depth)
	}
	isTrusted := func(c *x509.Certificate) bool { return slices.ContainsFunc(v.trusted, c.Equal) }
	for i, c := range chain {
		issuer := chain[min(i+1, len(chain)-1)]
		key, isRSA := c.PublicKey.(*rsa.PublicKey)
		var fault string
		switch {
		case !isForClients(c, i == 0):
			fault = "is not for TLS clients"
		case isRSA && key.N.BitLen() < leastRSABits:
			fault = "has too short a key"
		case extension(c, oidNameConstraints) != nil: // Go checks fewer kinds of name than OpenSSL does
			fault = "has name constraints"
		case !namesKeyOf(c, issuer):
			fault = "names another key than its issuer's"
		case i > 0 && isTrusted(c) && !isTrusted(issuer): // from there on OpenSSL looks only in the files
			fault = "is trusted, but its issuer is not"
		default:
			continue
		}
		return fmt.Errorf("the certificate of %q %s", c.Subject, fault)
	}
	return nil
}

// leastRSABits is the bound of OpenSSL's security level 2, which is Debian's default.
const leastRSABits = 2048

var (
	oidKeyUsage        = asn1.ObjectIdentifier{2, 5, 29, 15}
	oidNameConstraints = asn1.ObjectIdentifier{2, 5, 29, 30}
	oidExtKeyUsage     = asn1.ObjectIdentifier{2, 5, 29, 37}
	oidNetscapeType    = asn1.ObjectIdentifier{2, 16, 840, 1, 113730, 1, 1}
)

func extension(c *x509.Certificate, id asn1.ObjectIdentifier) *pkix.Extension {
	if i := slices.IndexFunc(c.Extensions, func(e pkix.Extension) bool { return e.Id.Equal(id) }); i >= 0 {
		return &c.Extensions[i]
	}
	return nil
}

// namesKeyOf reports whether the key that c says has signed it may be the issuer's.
func namesKeyOf(c, issuer *x509.Certificate) bool {
	return len(c.AuthorityKeyId) == 0 || len(issuer.SubjectKeyId) == 0 || bytes.Equal(c.AuthorityKeyId, issuer.SubjectKeyId)
}

// isForClients reports whether each list of uses that a certificate has includes a TLS client's.
// Unlike Go, OpenSSL does not count "any use".
func isForClients(c *x509.Certificate, isLeaf bool) bool {
	if extension(c, oidExtKeyUsage) != nil && !slices.Contains(c.ExtKeyUsage, x509.ExtKeyUsageClientAuth) {
		return false
	}
	if !isLeaf {
		return true
	}
	if kind := extension(c, oidNetscapeType); kind != nil {
		var uses asn1.BitString
		if _, err := asn1.Unmarshal(kind.Value, &uses); err != nil || uses.At(0) == 0 {
			return false
		}
	}
	return extension(c, oidKeyUsage) == nil || c.KeyUsage&(x509.KeyUsageDigitalSignature|x509.KeyUsageKeyAgreement) != 0
}

// UnmarshalCaddyfile reads:
//
//	verifier nginx DEPTH FILE...
func (v *ClientVerifier) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	d.Next()
	args := d.RemainingArgs()
	if len(args) < 2 || d.NextBlock(0) {
		return d.Err("verifier nginx takes a depth and the authorities' files, such as: verifier nginx 1 ca.pem")
	}
	depth, err := strconv.ParseUint(args[0], 10, 31)
	if err != nil {
		return d.Errf("verifier nginx: the depth %q is not a whole number", args[0])
	}
	v.Depth, v.Files = int(depth), args[1:]
	return nil
}

// Interface guards
var (
	_ caddy.Provisioner                  = (*ClientVerifier)(nil)
	_ caddyfile.Unmarshaler              = (*ClientVerifier)(nil)
	_ caddytls.ClientCertificateVerifier = (*ClientVerifier)(nil)
)
