package nginxroute

import (
	"cmp"
	"maps"
	"path"
	"strings"
)

// standardTypes gives, for each media type, the extensions that nginx's own mime.types has for it.
var standardTypes = map[string]string{
	"application/atom+xml": "atom", "application/java-archive": "ear jar war", "application/javascript": "js",
	"application/json": "json", "application/mac-binhex40": "hqx", "application/msword": "doc",
	"application/octet-stream": "bin deb dll dmg exe img iso msi msm msp", "application/pdf": "pdf",
	"application/postscript": "ai eps ps", "application/rss+xml": "rss", "application/rtf": "rtf",
	"application/vnd.apple.mpegurl": "m3u8", "application/vnd.google-earth.kml+xml": "kml",
	"application/vnd.google-earth.kmz": "kmz", "application/vnd.ms-excel": "xls", "application/vnd.ms-fontobject": "eot",
	"application/vnd.ms-powerpoint": "ppt", "application/vnd.oasis.opendocument.graphics": "odg",
	"application/vnd.oasis.opendocument.presentation": "odp", "application/vnd.oasis.opendocument.spreadsheet": "ods",
	"application/vnd.oasis.opendocument.text":                                   "odt",
	"application/vnd.openxmlformats-officedocument.presentationml.presentation": "pptx",
	"application/vnd.openxmlformats-officedocument.spreadsheetml.sheet":         "xlsx",
	"application/vnd.openxmlformats-officedocument.wordprocessingml.document":   "docx",

	"application/vnd.wap.wmlc": "wmlc", "application/wasm": "wasm", "application/x-7z-compressed": "7z",
	"application/x-cocoa": "cco", "application/x-java-archive-diff": "jardiff", "application/x-java-jnlp-file": "jnlp",
	"application/x-makeself": "run", "application/x-perl": "pl pm", "application/x-pilot": "pdb prc",
	"application/x-rar-compressed": "rar", "application/x-redhat-package-manager": "rpm", "application/x-sea": "sea",
	"application/x-shockwave-flash": "swf", "application/x-stuffit": "sit", "application/x-tcl": "tcl tk",
	"application/x-x509-ca-cert": "crt der pem", "application/x-xpinstall": "xpi", "application/xhtml+xml": "xhtml",
	"application/xspf+xml": "xspf", "application/zip": "zip",

	"audio/midi": "kar mid midi", "audio/mpeg": "mp3", "audio/ogg": "ogg", "audio/x-m4a": "m4a", "audio/x-realaudio": "ra",
	"font/woff": "woff", "font/woff2": "woff2",

	"image/avif": "avif", "image/gif": "gif", "image/jpeg": "jpeg jpg", "image/png": "png", "image/svg+xml": "svg svgz",
	"image/tiff": "tif tiff", "image/vnd.wap.wbmp": "wbmp", "image/webp": "webp", "image/x-icon": "ico",
	"image/x-jng": "jng", "image/x-ms-bmp": "bmp",

	"text/css": "css", "text/html": "htm html shtml", "text/mathml": "mml", "text/plain": "txt",
	"text/vnd.sun.j2me.app-descriptor": "jad", "text/vnd.wap.wml": "wml", "text/x-component": "htc", "text/xml": "xml",

	"video/3gpp": "3gp 3gpp", "video/mp2t": "ts", "video/mp4": "mp4", "video/mpeg": "mpeg mpg", "video/quicktime": "mov",
	"video/webm": "webm", "video/x-flv": "flv", "video/x-m4v": "m4v", "video/x-mng": "mng", "video/x-ms-asf": "asf asx",
	"video/x-ms-wmv": "wmv", "video/x-msvideo": "avi",
}

// StandardTypes returns the media types of nginx's own mime.types, by extension.
func StandardTypes() map[string]string {
	table := map[string]string{}
	for media, extensions := range standardTypes {
		for extension := range strings.FieldsSeq(extensions) {
			table[extension] = media
		}
	}
	return table
}

var (
	types       = define("types", 1, many, StandardTypes(), addTypes)
	defaultType = defineValue("default_type", "text/plain", func(_ *compiler, media string) string { return media })
)

// addTypes reads "types TYPE EXTENSION...", "types standard", and "types none [EXTENSION...]", which
// takes extensions out again. A block's lines start from an empty table.
func addTypes(c *compiler, table map[string]string, args []string) map[string]string {
	if table == nil {
		table = map[string]string{}
	}
	if args[0] == "standard" {
		maps.Copy(table, StandardTypes())
	}
	if args[0] != "none" && (args[0] == "standard") != (len(args) == 1) {
		c.failf("takes a type and its extensions, or standard, or none")
	}
	for _, extension := range args[1:] {
		table[strings.ToLower(extension)] = args[0]
		if args[0] == "none" {
			delete(table, strings.ToLower(extension))
		}
	}
	return table
}

// contentType goes by the URI as in nginx, even where an alias gives the file another name.
func (req *request) contentType() string {
	_, name := path.Split(req.uri())
	var extension string
	if dot := strings.LastIndexByte(name, '.'); dot > 0 {
		extension = strings.ToLower(name[dot+1:])
	}
	return cmp.Or(types.of(req)[extension], defaultType.of(req))
}
