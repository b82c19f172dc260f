import { Column, Entity, PrimaryGeneratedColumn } from 'typeorm';

/** The business write of most tests. */
@Entity('charges')
export class Charge {
  @PrimaryGeneratedColumn() id: number;
  @Column('int', { default: 0 }) amount: number;
  @Column('text', { nullable: true, unique: true }) reference: string;
}
