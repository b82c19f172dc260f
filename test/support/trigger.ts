/** Makes every insert into `table` run `body`, at once or at the commit. */
export const trigger = (table, body, when = '') => `
  CREATE FUNCTION on_insert() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN ${body}; RETURN NULL; END $$;
  CREATE CONSTRAINT TRIGGER on_insert AFTER INSERT ON ${table} ${when} FOR EACH ROW EXECUTE FUNCTION on_insert()`;
