import { DataSource } from 'typeorm';
import { requireDatabaseUrl } from './apps/payments/src/config.js';
import { dataSourceOptions } from './apps/payments/src/database/data-source.js';

/** The payments sample's database, for the TypeORM command line (`npm run migration:*`). */
export default new DataSource(dataSourceOptions(requireDatabaseUrl()));
