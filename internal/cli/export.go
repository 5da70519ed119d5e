package cli

import (
	"bufio"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"

	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	"github.com/spf13/cobra"

	"github.com/caddylimits/caddy-limits/internal/status"
)

func init() { addCommand(exportCommand) }

func exportCommand() *cobra.Command {
	const use = "export ZONE"
	cmd := &cobra.Command{Use: use, Short: "Prints what every key of a zone has used, as CSV", Args: argsAsIn(use)}
	previous := cmd.Flags().Bool("previous", false, "Give the last finished day, week or month")
	asJSON := cmd.Flags().Bool("json", false, "Print a JSON array instead of CSV")
	findEndpoint := addEndpointFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		endpoint, err := findEndpoint()
		if err != nil {
			return err
		}
		query := url.Values{"zone": args, "previous": {strconv.FormatBool(*previous)}}
		response, err := caddycmd.AdminAPIRequest(endpoint, http.MethodGet, "/limits/export?"+query.Encode(), nil, nil)
		if err != nil {
			return explainAdminError(endpoint, err)
		}
		defer response.Body.Close()
		out := bufio.NewWriterSize(cmd.OutOrStdout(), 64<<10)
		if *asJSON {
			_, err = io.Copy(out, response.Body)
		} else {
			err = writeCSV(out, response.Body)
		}
		if reason := response.Trailer.Get(status.ErrorTrailer); reason != "" {
			err = errors.New(reason)
		}
		if err = cmp.Or(err, out.Flush()); err != nil {
			return fmt.Errorf("the export is not complete: %w", err)
		}
		return nil
	}
	return cmd
}

// writeCSV converts a JSON array of rows, one at a time.
func writeCSV(out *bufio.Writer, array io.Reader) error {
	decoder := json.NewDecoder(array)
	if _, err := decoder.Token(); err != nil {
		return err
	}
	_, err := out.WriteString(status.CSVHeading)
	for err == nil && decoder.More() {
		var row status.Row
		if err = decoder.Decode(&row); err == nil {
			_, err = out.Write(row.AppendCSV(out.AvailableBuffer()))
		}
	}
	if err == nil {
		_, err = decoder.Token() // the closing bracket, which only a whole export has
	}
	return err
}
