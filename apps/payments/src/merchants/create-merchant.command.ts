import { requireDatabaseUrl } from '../config.js';
import { issueApiKey } from './add-merchant.js';

const name = process.argv.slice(2).join(' ').trim();
if (!name) throw new Error('Name the merchant: npm run merchant:create -- "Shop name"');
console.log(await issueApiKey(requireDatabaseUrl(), name));
