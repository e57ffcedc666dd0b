"""`splatlabel export`: labels as plain files, for tools that cannot read `.rrd` layers."""
