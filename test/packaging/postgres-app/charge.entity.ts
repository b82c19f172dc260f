import { Column, Entity, PrimaryGeneratedColumn } from 'typeorm';

@Entity('charges')
export class Charge {
  @PrimaryGeneratedColumn() id: number;
  @Column() amount: number;
}
