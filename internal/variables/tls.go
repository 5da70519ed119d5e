package variables

import (
	"crypto/sha1" //nolint:gosec // nginx defines the fingerprint as SHA-1
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/hex"
	"fmt"
	"net/http"
	"slices"
	"strings"
)

func ofTLS(get func(*tls.ConnectionState) string) part {
	return public(func(r *http.Request) string {
		if r.TLS == nil {
			return ""
		}
		return get(r.TLS)
	})
}

func ofCertificate(needs Needs, appendValue func(dst []byte, r *Request, c *x509.Certificate) []byte) part {
	return part{Uses: Uses{Needs: needs}, append: func(dst []byte, r *Request) []byte {
		if state := r.HTTP.TLS; state != nil && len(state.PeerCertificates) > 0 {
			return appendValue(dst, r, state.PeerCertificates[0])
		}
		return dst
	}}
}

var tlsVersions = map[uint16]string{tls.VersionTLS10: "TLSv1", tls.VersionTLS11: "TLSv1.1", tls.VersionTLS12: "TLSv1.2", tls.VersionTLS13: "TLSv1.3"}

var (
	sslServerName   = ofTLS(func(s *tls.ConnectionState) string { return s.ServerName })
	sslProtocol     = ofTLS(func(s *tls.ConnectionState) string { return tlsVersions[s.Version] })
	sslClientVerify = ofTLS(func(s *tls.ConnectionState) string {
		return choose(len(s.VerifiedChains) > 0, "SUCCESS", choose(len(s.PeerCertificates) > 0, "FAILED:unverified", "NONE"))
	})
	sslClientSubject = ofCertificate(NamesClient, func(dst []byte, r *Request, c *x509.Certificate) []byte {
		return r.appendName(dst, &c.Subject, c.RawSubject)
	})
	sslClientIssuer = ofCertificate(0, func(dst []byte, r *Request, c *x509.Certificate) []byte {
		return r.appendName(dst, &c.Issuer, c.RawIssuer)
	})
	sslClientSerial = ofCertificate(NamesClient, func(dst []byte, _ *Request, c *x509.Certificate) []byte {
		return fmt.Appendf(dst, "%02X", c.SerialNumber.Bytes())
	})
	sslClientFingerprint = ofCertificate(NamesClient, func(dst []byte, _ *Request, c *x509.Certificate) []byte {
		digest := sha1.Sum(c.Raw) //nolint:gosec // as above
		return hex.AppendEncode(dst, digest[:])
	})
)

// attribute is one part of a distinguished name, such as CN=alice.
type attribute struct {
	Type  asn1.ObjectIdentifier
	Value asn1.RawValue
}

// attributeSET is a relative distinguished name. The suffix tells package asn1 that it is a set.
type attributeSET []attribute

// attributeNames are OpenSSL's short names.
var attributeNames = map[string]string{
	"2.5.4.3": "CN", "2.5.4.4": "SN", "2.5.4.5": "serialNumber", "2.5.4.6": "C", "2.5.4.7": "L", "2.5.4.8": "ST",
	"2.5.4.9": "street", "2.5.4.10": "O", "2.5.4.11": "OU", "2.5.4.12": "title", "2.5.4.13": "description",
	"2.5.4.15": "businessCategory", "2.5.4.16": "postalAddress", "2.5.4.17": "postalCode", "2.5.4.18": "postOfficeBox",
	"2.5.4.20": "telephoneNumber", "2.5.4.41": "name", "2.5.4.42": "GN", "2.5.4.43": "initials",
	"2.5.4.44": "generationQualifier", "2.5.4.45": "x500UniqueIdentifier", "2.5.4.46": "dnQualifier",
	"2.5.4.65": "pseudonym", "2.5.4.72": "role", "2.5.4.97": "organizationIdentifier",
	"0.9.2342.19200300.100.1.1": "UID", "0.9.2342.19200300.100.1.3": "mail", "0.9.2342.19200300.100.1.25": "DC",
	"1.2.840.113549.1.9.1": "emailAddress", "1.2.840.113549.1.9.2": "unstructuredName", "1.2.840.113549.1.9.8": "unstructuredAddress",
	"1.3.6.1.4.1.311.60.2.1.1": "jurisdictionL", "1.3.6.1.4.1.311.60.2.1.2": "jurisdictionST", "1.3.6.1.4.1.311.60.2.1.3": "jurisdictionC",
}

// appendName appends a distinguished name as nginx writes it, which is OpenSSL's form of RFC 2253.
// A key has Go's form instead, because that is part of the format of saved quotas and shared zones.
func (r *Request) appendName(dst []byte, parsed *pkix.Name, der []byte) []byte {
	var name []attributeSET
	if r.key.building {
		return append(dst, parsed.String()...)
	}
	if _, err := asn1.Unmarshal(der, &name); err != nil {
		r.Err = fmt.Errorf("cannot read a name in the client's certificate: %w", err)
		return dst
	}
	separator := ""
	for _, set := range slices.Backward(name) {
		for _, a := range slices.Backward(set) {
			dst = a.appendTo(append(dst, separator...))
			separator = "+"
		}
		separator = ","
	}
	return dst
}

func (a *attribute) appendTo(dst []byte) []byte {
	short, known := attributeNames[a.Type.String()]
	var text string
	if _, err := asn1.Unmarshal(a.Value.FullBytes, &text); err != nil || !known {
		return fmt.Appendf(dst, "%s=#%X", choose(known, short, a.Type.String()), a.Value.FullBytes)
	}
	dst = append(append(dst, short...), '=')
	for i, c := range []byte(text) {
		switch {
		case c < ' ' || c > '~':
			dst = fmt.Appendf(dst, `\%02X`, c)
		case strings.IndexByte(`,+"\<>;`, c) >= 0, i == 0 && c == '#', c == ' ' && (i == 0 || i == len(text)-1):
			dst = append(dst, '\\', c)
		default:
			dst = append(dst, c)
		}
	}
	return dst
}
