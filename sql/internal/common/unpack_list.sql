-- The items of a list that store/packed_lists.py has made into one text.
CREATE FUNCTION queuety.unpack_list(packed text)
RETURNS text[] LANGUAGE sql IMMUTABLE AS $$ SELECT string_to_array(packed, E'\x01') $$;
