/** A second tenant, a role, and functions that make settings. */
export const schemaFor = (role) => `
    CREATE ROLE ${role};
    CREATE SCHEMA t1;
    CREATE TABLE t1.notes (note text);
    CREATE TABLE public.notes (note text);
    CREATE TABLE pairs (id int PRIMARY KEY, late int REFERENCES pairs DEFERRABLE INITIALLY DEFERRED,
      early int REFERENCES pairs DEFERRABLE);
    CREATE FUNCTION use_tenant(name text) RETURNS void LANGUAGE plpgsql AS
      $$ BEGIN EXECUTE format('SET search_path TO %I, public', name); END $$;
    CREATE FUNCTION bypass() RETURNS text LANGUAGE sql AS
      $$ SELECT set_config('app.bypass', 'on', true) $$;
    CREATE FUNCTION "asAdmin"() RETURNS void LANGUAGE plpgsql AS $$ BEGIN PERFORM bypass(); END $$;
    -- A deferred trigger runs inside COMMIT, and so sees the settings that the commit has.
    CREATE TABLE commits (durability text);
    CREATE FUNCTION note_commit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
      INSERT INTO public.commits VALUES (current_setting('synchronous_commit')); RETURN NULL; END $$;
    CREATE CONSTRAINT TRIGGER note_commit AFTER INSERT ON charges INITIALLY DEFERRED
      FOR EACH ROW EXECUTE FUNCTION note_commit()`;
